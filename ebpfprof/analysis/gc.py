"""How long garbage collection paused each runtime, and how large its heap was."""

from collections import Counter
from functools import cached_property

import msgspec
from msgspec.structs import replace

from ebpfprof.analysis import pauses
from ebpfprof.common import text
from ebpfprof.recording.facts import DetectedRuntime
from ebpfprof.recording.gc import GcSummary, across_runs
from ebpfprof.recording.labels import Label, Source
from ebpfprof.recording.reader import Recording

_FULL_COVERAGE = 0.99
_PROCESSES_TRACED = 20
"""Looking up stacks is slow, so it is done only for the processes that paused longest."""
_MOST_SITES = 50


class GenerationFigures(msgspec.Struct):
    pid: int
    runtime: str
    generation: int
    name: str
    count: int
    pauses: int
    pause_ns: int
    p50_pause_ns: int | None
    p99_pause_ns: int | None
    max_pause_ns: int
    wall_share: float
    coverage: float
    reclaimed_bytes: int | None
    reclaimed_objects: int | None
    longest_trigger: Source | msgspec.UnsetType | None = msgspec.UNSET


class Survival(Source, kw_only=True):
    """The shares of a line's sampled bytes that survived their first collection and that died."""

    pid: int
    survived: float
    died: float


class ManagedHeap(msgspec.Struct):
    """Some fields of `GcSummary`."""

    pid: int
    runtime: str
    heap_bytes: int | None
    peak_heap_bytes: int | None
    live_bytes: int | None
    allocated_bytes: int | None
    allocated_objects: int | None
    allocation_coverage: float


class Gc:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    @cached_property
    def summaries(self) -> list[GcSummary]:
        """One for each runtime of each process. The one that paused longest comes first."""
        found = map(_without_growth, self._recording.facts(GcSummary).values())
        joined = across_runs(found, self._recording.lineage.latest)
        return sorted(joined, key=lambda summary: -summary.paused_ns)

    @cached_property
    def names(self) -> dict[tuple[int, str], str]:
        """A unique name for each process id and runtime. An exec or a reboot repeats a PID."""
        names, seen = {}, Counter[str]()
        for summary in sorted(self.summaries, key=lambda summary: summary.process):
            seen[name := f"{summary.title} · {summary.pid}"] += 1
            names[summary.process, summary.runtime] = name + f" ({seen[name]})" * (seen[name] > 1)
        return names

    @property
    def unobserved(self) -> list[DetectedRuntime]:
        """The runtimes whose collections could not be probed, or not all the time."""
        return [f for f in self._recording.facts(DetectedRuntime).values() if "gc" in f.problems]

    @property
    def least_coverage(self) -> float | None:
        """None unless some runtime was probed only in windows."""
        return min((each.coverage for each in self.summaries if _is_windowed(each)), default=None)

    def title(self, summary: GcSummary) -> str:
        return f"{summary.title} in {self._recording.processes[summary.process].name} {summary.pid}"

    def trigger(self, summary: GcSummary, generation: int) -> list[Label]:
        """The program's frames in a generation's longest pause, innermost first."""
        longest = summary.generations[generation].longest
        if longest and any(summary is each for each in self.summaries[:_PROCESSES_TRACED]):
            return pauses.trigger_of(self._recording, summary.pid, longest[0])
        return []

    def generations(self) -> list[GenerationFigures]:
        return [
            replace(row, longest_trigger=Source(*frames[0].source) if frames else None)
            for summary in self.summaries
            for row in generation_figures(summary)
            for frames in [self.trigger(summary, row.generation)]
        ]

    def survival(self) -> list[Survival]:
        return [
            Survival(*line.source, pid=summary.pid, survived=share, died=1 - share)
            for summary in self.summaries[:_PROCESSES_TRACED]
            for line, share in [*pauses.survival(self._recording, summary).items()][:_MOST_SITES]
        ]

    def heaps(self) -> list[ManagedHeap]:
        return msgspec.convert(self.summaries, list[ManagedHeap], from_attributes=True)


def generation_figures(summary: GcSummary) -> list[GenerationFigures]:
    return [
        GenerationFigures(
            pid=summary.pid,
            runtime=summary.runtime,
            generation=number,
            name=generation.name,
            count=generation.collections,
            pauses=generation.pauses,
            pause_ns=generation.pause_ns,
            p50_pause_ns=generation.percentile(0.5),
            p99_pause_ns=generation.percentile(0.99),
            max_pause_ns=generation.max_pause_ns or 0,
            wall_share=summary.share(generation.paused_ns),
            coverage=summary.coverage,
            reclaimed_bytes=generation.reclaimed_bytes,
            reclaimed_objects=generation.reclaimed_objects,
        )
        for number, generation in enumerate(summary.generations)
    ]


def caveat(summary: GcSummary) -> str | None:
    """What the reader must know if some collections went unseen."""
    if _is_windowed(summary):
        return (
            "Collections were too frequent to watch within --max-overhead. These are the ones in"
            f" {text.percent(summary.coverage)} of the time; a longer pause may have been missed."
            " --max-overhead off sees every one."
        )
    if summary.late_ns:
        return f"Its first {text.duration(summary.late_ns)} passed before it was probed."
    return None


def _is_windowed(summary: GcSummary) -> bool:
    return summary.armed_ns < _FULL_COVERAGE * (summary.watched_ns - summary.late_ns)


def _without_growth(summary: GcSummary) -> GcSummary:
    """Older recordings blame a heap's growth on whichever line crossed the GC's threshold."""
    if summary.allocation != "Net growth in containers":
        return summary
    return replace(summary, allocated_bytes=None, allocated_objects=None)
