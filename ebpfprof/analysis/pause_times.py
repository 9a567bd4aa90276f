"""For how long garbage collection paused each runtime in a range of time."""

from collections import Counter
from functools import cached_property

import msgspec

from ebpfprof.analysis.coverage import armed_intervals, armed_within
from ebpfprof.common.units import MILLISECOND
from ebpfprof.recording import query
from ebpfprof.recording.gc import GcSummary
from ebpfprof.recording.model import Armed
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection


class Paused(msgspec.Struct):
    ns: int
    armed_ns: int
    """The time in which the GC probes were armed."""


class PauseTimes:
    def __init__(self, recording: Recording, selection: Selection) -> None:
        """Only the selection's range counts: a pause concerns all of a process's threads."""
        self._recording = recording
        self._start, self._end = recording.span(selection)
        self._whole = (self._start, self._end) == (0, recording.duration_ns)

    def of(self, summary: GcSummary) -> Paused:
        if self._whole:
            return Paused(summary.paused_ns, summary.armed_ns)
        process = self._recording.lineage.latest(summary.process)
        summed = self._weights[process] + self._across_the_edges(summary)
        armed_ns = armed_within(self.intervals(summary), self._start, self._end)
        return Paused(max(round(summed * overlap(summary)), 0), round(armed_ns))

    def intervals(self, summary: GcSummary) -> list[Armed]:
        """Without intervals on record, the armed time is spread over the process's life."""
        process = self._recording.processes[summary.process]
        life = process.start_ns, process.end_ns or self._recording.duration_ns
        evenly = Armed("gc", process.id, *life, summary.armed_ns)
        return self._armed.get(self._recording.lineage.latest(process.id)) or [evenly]

    @cached_property
    def _armed(self) -> dict[int, list[Armed]]:
        return armed_intervals(self._recording, "gc")

    @cached_property
    def _weights(self) -> Counter[int]:
        during = Selection("gc_pause", start_ns=self._start, end_ns=self._end)
        totals = query.process_totals(self._recording, during)
        return Counter({total.process.id: total.weight for total in totals})

    def _across_the_edges(self, summary: GcSummary) -> int:
        """The profile counts a pause whole at its start. This cuts the long ones to the range."""
        correction = 0
        for start, ns in timed_pauses(summary):
            inside = min(start + ns, self._end) - max(start, self._start)
            counted = self._start <= start - start % MILLISECOND < self._end
            correction += max(inside, 0) - ns * counted
        return correction


def timed_pauses(summary: GcSummary) -> list[tuple[int, int]]:
    """The start and length of each pause that has an event of its own."""
    longest = (pause for generation in summary.generations for pause in generation.longest)
    return [(pause.start_ns, pause.ns) for pause in longest if pause.weight == pause.ns]


def overlap(summary: GcSummary) -> float:
    """Scales the profile, which adds up the pauses of threads that collect side by side."""
    return summary.paused_ns / max(sum(each.pause_ns for each in summary.generations), 1)
