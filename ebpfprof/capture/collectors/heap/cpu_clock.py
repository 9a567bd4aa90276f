"""A process's CPU time at the edges of its windows, which are reported some time later."""

import time
from collections import deque

import numpy as np

from ebpfprof.capture.process import procfs
from ebpfprof.common.units import SECOND

_READINGS = 128


class CpuClock:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._readings = deque([(time.monotonic_ns(), procfs.cpu_nanoseconds(pid))], _READINGS)
        self._taken = self._readings[0][1]

    def read(self) -> None:
        """Call it each second, since a process that has gone has no clock."""
        if (cpu := procfs.cpu_nanoseconds(self._pid)) >= self._readings[-1][1]:
            self._readings.append((time.monotonic_ns(), cpu))

    def used_until(self, moment: int) -> int:
        """The CPU time from the last `take` to this moment."""
        if moment > self._readings[-1][0]:
            self.read()
        times, cpu = np.array(self._readings).T
        return max(round(np.interp(moment, times, cpu)) - self._taken, 0)

    def progress(self, start: int, end: int) -> list[tuple[int, float]]:
        """Moments a second apart, up to `end`, and the share of that time's CPU used by each."""
        times, cpu = np.array(self._readings).T
        seconds = max(round((end - max(start, times[0])) / SECOND), 1)
        moments = end - SECOND * np.arange(seconds, -1, -1)
        used = np.interp(moments, times, cpu - cpu[0])
        if not (whole := used[-1] - used[0]):
            return [(end, 1.0)]
        return list(zip(moments[1:].tolist(), ((used[1:] - used[0]) / whole).tolist(), strict=True))

    def take(self, moment: int) -> int:
        self._taken += (used := self.used_until(moment))
        return used
