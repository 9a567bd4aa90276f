"""Each process's collections, and the code behind its pauses and allocations in a range."""

import numpy as np
from msgspec import UNSET, Struct, UnsetType

from ebpfprof.analysis import pauses
from ebpfprof.analysis.gc import Gc, GenerationFigures, caveat, generation_figures
from ebpfprof.analysis.pause_times import Paused, PauseTimes
from ebpfprof.common.arrays import F64
from ebpfprof.output.dashboard.documents.overview import Extent, extent
from ebpfprof.output.dashboard.parameters import Parameters
from ebpfprof.recording.gc import HEAP_READINGS, GcSummary
from ebpfprof.recording.labels import Label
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


def collections(recording: Recording, selection: Selection, parameters: Parameters) -> Collections:
    """The runtimes that paused longest in the selected time come first."""
    gc, lineage, times = Gc(recording), recording.lineage, PauseTimes(recording, selection)
    chosen = {id for process in recording.processes_in(selection) for id in lineage.ids(process.id)}
    ranked = [(times.of(summary), summary) for summary in gc.summaries if summary.process in chosen]
    ranked.sort(key=lambda each: (-each[0].ns, -each[0].armed_ns))
    within = Selection("gc_pause", (), selection.threads, selection.start_ns, selection.end_ns)
    shown = [
        GcProcess(
            pid=summary.pid,
            name=gc.names[summary.process, summary.runtime],
            title=gc.title(summary),
            caveat=caveat(summary),
            paused=paused,
            generations=generation_figures(summary),
            longest=_longest(recording, summary, within),
            triggers=_triggers(recording, summary, within),
            heap={k: _series(recording, summary, within, r) for k, r in HEAP_READINGS.items()},
            allocation=_allocation(recording, summary, within),
        )
        for paused, summary in ranked[:_MOST_PROCESSES]
    ]
    problems = {fact.problems["gc"] for fact in gc.unobserved if fact.process in chosen}
    return Collections(*extent(recording), shown, len(ranked) - len(shown), sorted(problems))


def exported(recording: Recording, selection: Selection) -> list[Parameters]:
    """Under a filter of times or threads there is none: it would give away what was left out."""
    if selection.threads or selection.start_ns or selection.end_ns is not None:
        return []
    pids = [summary.pid for summary in Gc(recording).summaries[:_MOST_EXPORTED]]
    return [{}, *({"pid": str(pid)} for pid in pids if pid in (selection.pids or pids))]


def _frame(label: Label) -> tuple[str | None, str | None, str]:
    return label.function if label.is_code else None, label.file, label.location


def _longest(recording: Recording, summary: GcSummary, within: Selection) -> list[LongPause]:
    start, end = recording.span(within)
    found = [(p, n) for n, each in enumerate(summary.generations) for p in each.longest]
    found = sorted((f for f in found if start <= f[0].start_ns < end), key=lambda f: -f[0].ns)
    rows = []
    for pause, generation in found[:_MOST_ROWS]:
        frames = [GcFrame(*_frame(f)) for f in pauses.trigger_of(recording, summary.pid, pause)[:3]]
        rows.append(LongPause(pause.start_ns, pause.ns, generation, frames))
    return rows


def _triggers(recording: Recording, summary: GcSummary, within: Selection) -> Triggers:
    lines, _, total = pauses.heaviest(recording, "gc_pause", summary.pid, within)
    return Triggers(total, [GcLine(*_frame(f), w) for f, w in lines.most_common(_MOST_ROWS)])


def _allocation(recording: Recording, summary: GcSummary, within: Selection) -> ManagedAllocation:
    lines, classes, total = pauses.allocations(recording, summary, within)
    survival = pauses.survival(recording, summary)
    return ManagedAllocation(
        summary.allocation or "Allocated",
        pauses.allocation_profile(summary),
        total,
        [
            GcLine(*_frame(f), weight, survival.get(f))
            for f, weight in lines.most_common(_MOST_ROWS)
        ],
        [ClassWeight(*each) for each in classes.most_common(_MOST_ROWS)],
    )


def _series(recording: Recording, summary: GcSummary, within: Selection, name: str) -> HeapSeries:
    start, end = recording.span(within)
    runs = [recording.readings(name, id) for id in recording.lineage.ids(summary.process)]
    times, values = map(np.concatenate, zip(*runs, strict=True))
    kept = slice(max(int(times.searchsorted(start, "right")) - 1, 0), int(times.searchsorted(end)))
    times, values = times[kept], values[kept]
    firsts = np.arange(0, len(times), len(times) // _MOST_POINTS + 1)
    peaks = np.maximum.reduceat(values, firsts) if len(firsts) else values
    return HeapSeries(times[firsts].astype(np.float64), peaks)
