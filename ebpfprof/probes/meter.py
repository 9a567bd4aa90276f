"""What one collector's probes take from one process, against what they may take."""

import time
from typing import Any

from ebpfprof.process import procfs

IDLE_SHARE = 0.25
"""A process that uses less of a CPU than this is treated as if it used this much."""
_MOST_LENT_NS = 10**9
_MEMORY = 0.8
_NO_ALARM = 2**64 - 1


class Basis:
    """The target's time, of which the budget is a share.

    What a process is given for being idle is a loan against its next busy time. Otherwise one that
    works in bursts would pay for its pauses too, and lose a multiple of the budget.
    """

    def __init__(self) -> None:
        self.total = 0.0
        self._lent = 0.0

    def add(self, cpu_ns: float, wall_ns: float) -> float:
        """Returns by how much it grew."""
        granted = IDLE_SHARE * wall_ns
        lent = self._lent + granted - cpu_ns
        self._lent = min(max(lent, 0), _MOST_LENT_NS)
        gained = granted + max(-lent, 0)
        self.total += gained
        return gained


class Meter:
    def __init__(self, pid: int, window: Any) -> None:
        """`window` is the process's `struct window`, shared with BPF."""
        self._pid, self._window = pid, window
        self._wall, self._cpu = time.monotonic_ns(), procfs.cpu_nanoseconds(pid)
        self._basis = Basis()
        self._outside = 0
        self._recent_basis = self._recent_wall = 0.0
        self.cost = 0
        self.credit = 0.0
        """Nanoseconds that the probes may still take."""

    @property
    def basis(self) -> float:
        return self._basis.total

    @property
    def pace(self) -> float:
        """By how much the basis has lately grown in a nanosecond."""
        return self._recent_basis / self._recent_wall if self._recent_wall else 1.0

    @property
    def hits(self) -> int:
        return int(self._window["hits"])

    def charge(self, nanoseconds: int) -> None:
        """For a cost that BPF cannot count."""
        self._outside += nanoseconds

    def read(self, allowed: float, most_credit: float) -> None:
        wall, cpu = time.monotonic_ns(), max(self._cpu, procfs.cpu_nanoseconds(self._pid))
        cost = int(self._window["cost"]) + self._outside
        basis = self._basis.add(cpu - self._cpu, wall - self._wall)
        self._recent_basis = _MEMORY * self._recent_basis + basis
        self._recent_wall = _MEMORY * self._recent_wall + wall - self._wall
        self.credit = min(most_credit, self.credit + allowed * basis - (cost - self.cost))
        self._wall, self._cpu, self.cost = wall, cpu, cost

    def set_alarm(self, after_cost: float | None) -> None:
        """BPF wakes the arming thread when the probes have taken this much more."""
        counted = max(0, self.cost - self._outside)
        limit = _NO_ALARM if after_cost is None else counted + max(0, int(after_cost))
        self._window["alarm"] = limit
