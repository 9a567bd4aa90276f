"""What one collector's probes take from one process, against what they may take."""

import contextlib
import time
from typing import Any

IDLE_SHARE = 0.25
"""A process that uses less of a CPU than this is treated as if it used this much."""
_NO_ALARM = 2**64 - 1


class Meter:
    def __init__(self, pid: int, window: Any) -> None:
        """`window` is the process's `struct window`, shared with BPF."""
        self._window = window
        self._clock = ~pid << 3 | 2  # As clock_getcpuclockid makes it.
        self._wall, self._cpu = time.monotonic_ns(), 0
        self._cpu = self._cpu_ns()
        self.cost = 0
        self.basis = 0.0
        """The target's time so far, of which the budget is a share."""
        self.credit = 0.0
        """Nanoseconds that the probes may still take."""

    @property
    def hits(self) -> int:
        return int(self._window["hits"])

    def read(self, allowed: float, most_credit: float) -> None:
        wall, cpu, cost = time.monotonic_ns(), self._cpu_ns(), int(self._window["cost"])
        basis = max(cpu - self._cpu, IDLE_SHARE * (wall - self._wall))
        self.credit = min(most_credit, self.credit + allowed * basis - (cost - self.cost))
        self.basis += basis
        self._wall, self._cpu, self.cost = wall, cpu, cost

    def set_alarm(self, after_cost: float | None) -> None:
        """BPF wakes the arming thread when the probes have taken this much more."""
        limit = _NO_ALARM if after_cost is None else self.cost + max(0, int(after_cost))
        self._window["alarm"] = limit

    def _cpu_ns(self) -> int:
        with contextlib.suppress(OSError):
            return max(self._cpu, time.clock_gettime_ns(self._clock))
        return self._cpu
