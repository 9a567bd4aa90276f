"""Each process's collections, and the code behind its pauses and allocations in a range."""

import sys
from collections.abc import Iterator

import numpy as np
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict, astuple

from ebpfprof.analysis import pauses
from ebpfprof.analysis.gc import Gc, GenerationFigures, caveat, generation_figures
from ebpfprof.analysis.pause_times import Paused, PauseTimes, overlap, timed_pauses
from ebpfprof.common.arrays import F64
from ebpfprof.output.dashboard.documents.overview import Extent, extent
from ebpfprof.output.dashboard.parameters import Parameters
from ebpfprof.recording.gc import HEAP_READINGS, GcSummary
from ebpfprof.recording.labels import Label
from ebpfprof.recording.model import Armed
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection

_MOST_PROCESSES = 6
_MOST_EXPORTED = 50
_MOST_ROWS = 10
_MOST_POINTS = 600


class GcFrame(Struct):
    function: str | None
    file: str | None
    place: str


class GcLine(GcFrame):
    weight: int
    survival: float | UnsetType | None = UNSET


class LongPause(Struct):
    start_ns: int
    ns: int
    generation: int
    frames: list[GcFrame]


class Triggers(Struct):
    total: int
    lines: list[GcLine]


class ClassWeight(Struct):
    name: str
    weight: int


class ManagedAllocation(Struct):
    title: str
    profile: str
    total: int
    lines: list[GcLine]
    classes: list[ClassWeight]


class HeapSeries(Struct):
    times_ns: F64
    bytes: F64


class GcProcess(Struct):
    pid: int
    name: str
    title: str
    caveat: str | None
    paused: Paused
    generations: list[GenerationFigures]
    longest: list[LongPause]
    triggers: Triggers
    heap: dict[str, HeapSeries]
    allocation: ManagedAllocation


class Collections(Extent):
    processes: list[GcProcess]
    more: int
    problems: list[str]


class GcHistory(GcProcess):
    """For an HTML export, which cuts it to a range: with every long pause and every reading."""

    process: int
    armed: list[Armed]
    overlap: float
    timed_pauses: list[tuple[int, int]]
    survival: dict[str, float]
    """By a line's file and `place`."""


class GcHistories(Struct):
    processes: list[GcHistory]
    more: int
    problems: list[tuple[int, str]]
    """Why a runtime was not observed, with its process id."""


def collections(recording: Recording, selection: Selection, _: Parameters) -> Collections:
    view = _GcView(recording, selection)
    shown = [view.process(each, _MOST_ROWS, _MOST_POINTS) for each in view.ranked[:_MOST_PROCESSES]]
    problems = sorted({problem for _, problem in view.problems})
    return Collections(*extent(recording), shown, len(view.ranked) - len(shown), problems)


def histories(recording: Recording, selection: Selection) -> GcHistories:
    view = _GcView(recording, selection)
    shown = [
        GcHistory(
            **asdict(view.process(summary, sys.maxsize, sys.maxsize)),
            process=recording.lineage.latest(summary.process),
            armed=view.times.intervals(summary),
            overlap=overlap(summary),
            timed_pauses=timed_pauses(summary),
            survival=view.survival(summary),
        )
        for summary in view.ranked[:_MOST_EXPORTED]
    ]
    return GcHistories(shown, len(view.ranked) - len(shown), view.problems)


class _GcView:
    def __init__(self, recording: Recording, selection: Selection) -> None:
        self._recording, lineage = recording, recording.lineage
        self._within = selection._replace(pids=(), interpreter_frames=False)
        self._gc, self.times = Gc(recording), PauseTimes(recording, selection)
        chosen = {id for p in recording.processes_in(selection) for id in lineage.ids(p.id)}
        self.ranked = sorted(
            (summary for summary in self._gc.summaries if summary.process in chosen),
            key=lambda summary: astuple(self.times.of(summary)),
            reverse=True,
        )
        """The runtimes that paused longest in the selected time come first."""
        unobserved = (fact for fact in self._gc.unobserved if fact.process in chosen)
        self.problems = [(lineage.latest(f.process), f.problems["gc"]) for f in unobserved]

    def process(self, summary: GcSummary, most_pauses: int, most_points: int) -> GcProcess:
        recording, within = self._recording, self._within
        lines, _, total = pauses.heaviest(recording, "gc_pause", summary.pid, within)
        triggers = [GcLine(*frame(line), ns) for line, ns in lines.most_common(_MOST_ROWS)]
        return GcProcess(
            pid=summary.pid,
            name=self._gc.names[summary.process, summary.runtime],
            title=self._gc.title(summary),
            caveat=caveat(summary),
            paused=self.times.of(summary),
            generations=generation_figures(summary),
            longest=list(self._longest(summary, most_pauses)),
            triggers=Triggers(total, triggers),
            heap={key: self._series(summary, of, most_points) for key, of in HEAP_READINGS.items()},
            allocation=_allocation(recording, summary, within),
        )

    def survival(self, summary: GcSummary) -> dict[str, float]:
        """Only of the selection's lines, so that a filtered export names no others."""
        lines, _, _ = pauses.allocations(self._recording, summary, self._within)
        shares = pauses.survival(self._recording, summary)
        return {
            f"{line.file or ''} {line.location}": shares[line] for line in lines if line in shares
        }

    def _longest(self, summary: GcSummary, count: int) -> Iterator[LongPause]:
        start, end = self._recording.span(self._within)
        found = [(p, n) for n, each in enumerate(summary.generations) for p in each.longest]
        found = sorted((f for f in found if start <= f[0].start_ns < end), key=lambda f: -f[0].ns)
        for pause, generation in found[:count]:
            frames = pauses.trigger_of(self._recording, summary.pid, pause)[:3]
            callers = [GcFrame(*frame(label)) for label in frames]
            yield LongPause(pause.start_ns, pause.ns, generation, callers)

    def _series(self, summary: GcSummary, name: str, most_points: int) -> HeapSeries:
        recording = self._recording
        start, end = recording.span(self._within)
        runs = [recording.readings(name, id) for id in recording.lineage.ids(summary.process)]
        times, values = map(np.concatenate, zip(*runs, strict=True))
        kept = slice(max(int(times.searchsorted(start, "right")) - 1, 0), times.searchsorted(end))
        times, values = times[kept], values[kept]
        firsts = np.arange(0, len(times), len(times) // most_points + 1)
        peaks = np.maximum.reduceat(values, firsts) if len(firsts) else values
        return HeapSeries(times[firsts].astype(np.float64), peaks)


def frame(label: Label) -> tuple[str | None, str | None, str]:
    """The fields of a `GcFrame`."""
    return label.function if label.is_code else None, label.file, label.location


def _allocation(recording: Recording, summary: GcSummary, within: Selection) -> ManagedAllocation:
    lines, classes, total = pauses.allocations(recording, summary, within)
    survival = pauses.survival(recording, summary)
    return ManagedAllocation(
        summary.allocation or "Allocated",
        pauses.allocation_profile(summary),
        total,
        [GcLine(*frame(f), weight, survival.get(f)) for f, weight in lines.most_common(_MOST_ROWS)],
        [ClassWeight(*each) for each in classes.most_common(_MOST_ROWS)],
    )
