"""The documents that the dashboard asks for. Each is served as `/api/NAME`."""

from collections.abc import Callable
from typing import NamedTuple

from ebpfprof.output.dashboard.documents import gc, memory, overview, processes, profile, threads
from ebpfprof.output.dashboard.parameters import Parameters
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection


class DocumentSpec(NamedTuple):
    document: Callable[[Recording, Selection, Parameters], object]
    """Its return annotation becomes the page's type."""
    exported: Callable[[Recording, Selection], list[Parameters]] | None = None
    """Lists the queries whose answers an HTML export holds. To others it answers null."""


DOCUMENTS = {
    "findings": DocumentSpec(overview.findings, overview.unless_filtered),
    "gaps": DocumentSpec(overview.gaps),
    "gc": DocumentSpec(gc.collections, lambda *_: []),  # An export sums it from the events.
    "growth": DocumentSpec(memory.growth),
    "memory": DocumentSpec(memory.memory, memory.exported),
    "processes": DocumentSpec(processes.processes, lambda *_: [{}]),
    "progress": DocumentSpec(overview.progress),
    "rss": DocumentSpec(processes.rss, processes.exported_rss),
    "stacks": DocumentSpec(profile.stacks),
    "summary": DocumentSpec(overview.summary),
    "switches": DocumentSpec(processes.switch_states),
    "thread_times": DocumentSpec(threads.thread_times, overview.unless_filtered),
    "threads": DocumentSpec(threads.threads),
    "timeline": DocumentSpec(profile.timeline),
}
