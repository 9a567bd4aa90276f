"""Reads what BPF has noted: the sums of allocations and frees, and the timing of each thread."""

import time

import numpy as np

from ebpfprof.capture.kernel import batches
from ebpfprof.capture.kernel.bpf import BpfObject
from ebpfprof.capture.kernel.btf import types_of
from ebpfprof.common.arrays import Rows

TallyKind = types_of("heap").enum_class("tally_kind", "TALLY_")
_KEY, _VALUE = (types_of("heap").struct(name).names or () for name in ("tally_key", "tally"))
TALLY = np.dtype(
    [
        *[(name, np.uint64 if name == "stack" else np.int64) for name in (*_KEY, *_VALUE)],
        *[(name, np.float64) for name in ("low", "scale", "high")],
        ("span", np.int64),  # the time that its window stands for, if that is more than its own
        ("waits", np.int64),  # the ticks for which its window has not been reported
    ]
)
_FIRST_GUESS_NS = 3000
_CLOCK_TRIES = 4


class HeapMaps:
    def __init__(self, bpf: BpfObject) -> None:
        self._tallies = bpf.maps["heap_tallies_0"], bpf.maps["heap_tallies_1"]
        self._control = bpf.maps["heap_control"].view()
        # The rest is for releases, which must never be refused, and for [other].
        self._control["most_rows"] = self._tallies[0].entries * 3 // 8
        self._costs = (0, 0)
        self.sample_ns: float = _FIRST_GUESS_NS
        self.processes = bpf.maps["heap_processes"].view()
        self._timings = bpf.maps["heap_timings"].view()
        self._lead = bpf.maps["scheduler_lead"].view()
        self._measure_lead = bpf.programs["measure_scheduler_lead"]
        self.set_clock()

    def timings_of(self, window: int) -> Rows:
        rows: Rows = self._timings[self._timings["window"] == window]
        return rows

    def set_clock(self) -> None:
        """Call it several times a second: NTP makes the scheduler's clock drift from ours."""
        candidates = []
        for _ in range(_CLOCK_TRIES):
            time.thread_time_ns()  # Makes the scheduler bring its clock up to date.
            self._measure_lead.run()
            candidates.append(int(self._lead["candidate"][0]))
        self._lead["nanoseconds"] = max(candidates)

    def swap_tallies(self) -> None:
        """The kernel fills the other map from now on. Give its programs a moment to notice."""
        self._control["filling"] ^= 1
        samples, nanoseconds = self._control[["samples", "sample_nanoseconds"]][0].item()
        if (new := samples - self._costs[0]) >= 16:
            self.sample_ns = max((nanoseconds - self._costs[1]) / new, 1)
            self._costs = samples, nanoseconds

    def take_tallies(self) -> Rows:
        """Empties the map that is not being filled."""
        idle = int(self._control["filling"][0]) ^ 1
        if not self._control["rows"][0, idle]:
            return np.zeros(0, TALLY)
        self._control["rows"][0, idle] = 0
        keys, values = batches.entries(self._tallies[idle], delete=True)
        rows = np.zeros(len(keys), TALLY)
        for source, names in ((keys, _KEY), (values, _VALUE)):
            for name in names:
                rows[name] = source[name]
        return rows
