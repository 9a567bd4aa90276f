"""The CPU time of all targets, of which the budget is a share."""

from collections.abc import Iterable

from ebpfprof.capture.kernel.bpf import BpfObject
from ebpfprof.capture.process import procfs


class TargetTime:
    """Reads the CPU clocks of long-lived processes. cpu.bpf.c sums the samples of the others.

    Samples alone are too few under a light load, and clocks alone miss short-lived processes.
    """

    def __init__(self, sampler: BpfObject) -> None:
        self._clocked = sampler.maps["clocked_processes"]
        self._sampled, self._sampled_ns = sampler.maps["unclocked_time"], 0
        self._clocks: dict[int, int] = {}

    def take_ns(self, lasting: Iterable[int]) -> int:
        """Since the last call."""
        before, self._sampled_ns = self._sampled_ns, int(self._sampled.get(0).sum())
        used, lasting = self._sampled_ns - before, set(lasting)
        for pid, read in list(self._clocks.items()):
            self._clocks[pid] = max(read, procfs.cpu_nanoseconds(pid))
            used += self._clocks[pid] - read
            if pid not in lasting:
                del self._clocks[pid]
                self._clocked.delete(pid)
        for pid in list(lasting - self._clocks.keys())[: self._clocked.entries - len(self._clocks)]:
            self._clocks[pid] = procfs.cpu_nanoseconds(pid)
            self._clocked.put(pid, 1)
        return used
