"""For how long garbage collection paused each runtime in a range of time."""

from collections import Counter, defaultdict

import msgspec

from ebpfprof.analysis import pauses
from ebpfprof.analysis.coverage import armed_within
from ebpfprof.recording import query
from ebpfprof.recording.gc import GcSummary
from ebpfprof.recording.model import Armed
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection


class Paused(msgspec.Struct):
    ns: int
    armed_ns: int
    """For how long it was watched."""


class PauseTimes:
    def __init__(self, recording: Recording, selection: Selection) -> None:
        """Only the selection's range counts: a pause concerns all of a process's threads."""
        self._recording = recording
        self._start, self._end = recording.span(selection)
        self._whole = (self._start, self._end) == (0, recording.duration_ns)
        self._weights = Counter[int]()
        self._armed = defaultdict[int, list[Armed]](list)
        latest = self._latest = recording.lineage.latest
        if not self._whole:
            during = Selection("gc_pause", start_ns=self._start, end_ns=self._end)
            for process, weight, _ in query.process_totals(recording, during):
                self._weights[latest(process.id)] += weight
            for armed in recording.armed("gc"):
                self._armed[latest(armed.process)].append(armed)

    def of(self, summary: GcSummary) -> Paused:
        if self._whole:
            return Paused(summary.paused_ns, summary.armed_ns)
        summed = self._weights[self._latest(summary.process)] + self._across_the_edges(summary)
        # The profile adds up the pauses of threads that collect side by side.
        overlap = summary.paused_ns / max(sum(g.pause_ns for g in summary.generations), 1)
        return Paused(max(round(summed * overlap), 0), round(self._armed_ns(summary)))

    def _across_the_edges(self, summary: GcSummary) -> int:
        """The profile has a pause whole where it starts. The long ones are known, and are cut."""
        correction = 0
        for pause in (pause for each in summary.generations for pause in each.longest):
            inside = min(pause.start_ns + pause.ns, self._end) - max(pause.start_ns, self._start)
            counted = self._start <= pauses.around(pause)[0] < self._end
            if pause.weight == pause.ns:
                correction += max(inside, 0) - pause.ns * counted
        return correction

    def _armed_ns(self, summary: GcSummary) -> float:
        """Without intervals on record, the armed time is spread over the process's life."""
        process = self._recording.processes[summary.process]
        life = process.start_ns, process.end_ns or self._recording.duration_ns
        evenly = Armed("gc", process.id, *life, summary.armed_ns)
        intervals = self._armed[self._latest(process.id)] or [evenly]
        return armed_within(intervals, self._start, self._end)
