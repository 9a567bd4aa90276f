"""Takes the sums of allocations and frees from the kernel."""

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


class Tallies:
    def __init__(self, bpf: BpfObject) -> None:
        self._maps = bpf.maps["heap_tallies_0"], bpf.maps["heap_tallies_1"]
        self._control = bpf.maps["heap_control"].view()
        # The rest is for releases, which must never be refused, and for [other].
        self._control["most_rows"] = self._maps[0].entries * 3 // 8
        self._costs = (0, 0)
        self.sample_ns: float = _FIRST_GUESS_NS

    def swap(self) -> None:
        """The kernel fills the other map from now on. Give its programs a moment to notice."""
        self._control["filling"] ^= 1
        samples, nanoseconds = self._control[["samples", "sample_nanoseconds"]][0].item()
        if (new := samples - self._costs[0]) >= 16:
            self.sample_ns = max((nanoseconds - self._costs[1]) / new, 1)
            self._costs = samples, nanoseconds

    def take(self) -> Rows:
        """Empties the map that is not being filled."""
        idle = int(self._control["filling"][0]) ^ 1
        if not self._control["rows"][0, idle]:
            return np.zeros(0, TALLY)
        self._control["rows"][0, idle] = 0
        keys, values = batches.entries(self._maps[idle], delete=True)
        rows = np.zeros(len(keys), TALLY)
        for source, names in ((keys, _KEY), (values, _VALUE)):
            for name in names:
                rows[name] = source[name]
        return rows
