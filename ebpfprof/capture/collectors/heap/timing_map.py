"""Reads what bpf/probes/heap_timing.h has noted of each thread in a window."""

import time

from ebpfprof.capture.kernel.bpf import BpfObject
from ebpfprof.common.arrays import Rows

_TRIES = 4


class TimingMap:
    def __init__(self, bpf: BpfObject) -> None:
        self._rows = bpf.maps["heap_timings"].view()
        self._lead = bpf.maps["scheduler_lead"].view()
        self._measure = bpf.programs["measure_scheduler_lead"]
        self.set_clock()

    def of(self, window: int) -> Rows:
        rows: Rows = self._rows[self._rows["window"] == window]
        return rows

    def set_clock(self) -> None:
        """Call it several times a second: NTP makes the two clocks drift apart."""
        candidates = []
        for _ in range(_TRIES):
            time.thread_time_ns()
            self._measure.run()
            candidates.append(int(self._lead["candidate"][0]))
        self._lead["nanoseconds"] = max(candidates)
