"""The documents that the dashboard asks for. Each is served as `/api/NAME`."""

from collections.abc import Callable
from typing import NamedTuple

from ebpfprof.output.dashboard.documents import gc, memory, overview, processes, profile, threads
from ebpfprof.output.dashboard.parameters import Parameters
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection


class Endpoint(NamedTuple):
    document: Callable[[Recording, Selection, Parameters], object]
    """Its return annotation becomes the page's type."""
    exported: Callable[[Recording, Selection], list[Parameters]] | None = None
    """Lists the queries whose answers an HTML export holds. To others it answers null."""


DOCUMENTS = {
    "findings": Endpoint(overview.findings, overview.unless_filtered),
    "gaps": Endpoint(overview.gaps),
    "gc": Endpoint(gc.collections, lambda *_: []),
    "growth": Endpoint(memory.growth),
    "memory": Endpoint(memory.memory, memory.exported),
    "processes": Endpoint(processes.processes, lambda *_: [{}]),
    "progress": Endpoint(overview.progress),
    "rss": Endpoint(processes.rss, processes.exported_rss),
    "stacks": Endpoint(profile.stacks),
    "summary": Endpoint(overview.summary),
    "switches": Endpoint(processes.switch_states),
    "thread_times": Endpoint(threads.thread_times, overview.unless_filtered),
    "threads": Endpoint(threads.threads),
    "timeline": Endpoint(profile.timeline),
}
