"""A process's CPU time at the edges of its windows, which are heard of some time after."""

import time
from collections import deque

import numpy as np

from ebpfprof.process import procfs

_READINGS = 16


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
        """Since the last `take`."""
        if moment > self._readings[-1][0]:
            self.read()
        times, cpu = np.array(self._readings).T
        return max(round(np.interp(moment, times, cpu)) - self._taken, 0)

    def take(self, moment: int) -> int:
        self._taken += (used := self.used_until(moment))
        return used
