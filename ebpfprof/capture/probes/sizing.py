"""How long a window is to be and how often one may open, from what the last few cost."""

import random
import time

from ebpfprof.capture.probes.meter import Reading
from ebpfprof.capture.probes.probe import CannotProbe
from ebpfprof.common.units import MILLISECOND

SHORTEST_NS = MILLISECOND // 2
_LONGEST_NS = 100 * MILLISECOND
_SAVING_NS = 200 * MILLISECOND
_WIDEN_BELOW = 0.7
_MEMORY = 0.8
_LATE_NS = 20 * MILLISECOND
_STALL_NS = 250 * MILLISECOND
_STALLS_TO_STOP = 4
_FORGIVEN = 0.005
"""The share of a stall that each smooth window cancels: a long run meets a few by chance."""
_BACK_OFF = 10
_STALLED = (
    "setting or removing its breakpoints stalled again and again, last for {seconds:.1f} s: some "
    "process that maps the same files holds its own memory map for long, as MAP_POPULATE does"
)


class WindowSizer:
    def __init__(self, delay_ns: int) -> None:
        """`delay_ns` is what one window may take from each of the target's threads."""
        self._delay_ns = self._longest_ns = delay_ns
        self._cost = self._length = self._earned = 0.0

    def learn(self, used: Reading, length_ns: int, *, cut_short: bool) -> None:
        self._cost = _MEMORY * self._cost + used.cost_ns
        self._length = _MEMORY * self._length + length_ns
        self._earned = _MEMORY * self._earned + used.earned_ns
        # Windows that are cut see only the beginnings of bursts, so they must stay the exception.
        longest = self._longest_ns * (0.25 if cut_short else 1.5)
        self._longest_ns = round(min(max(longest, self._delay_ns), _LONGEST_NS))

    @property
    def affords_staying(self) -> bool:
        return self._cost <= _WIDEN_BELOW * self._earned

    @property
    def most_cost(self) -> float:
        """Threads that run side by side are delayed side by side."""
        return self._delay_ns * max(1.0, self._density)

    def credit_to_open(self, income: float) -> float:
        """Arming and disarming cost as much as a short window, so it saves up for a long one."""
        saved = min(0.7 * self.most_cost, income * _SAVING_NS)
        return max(SHORTEST_NS * self._density, saved) * random.uniform(0.5, 1.5)

    def length(self, credit: float) -> int:
        """Fixed in advance: a window that ended on what it saw would under-count busy times."""
        affordable = min(credit, 0.8 * self.most_cost) / max(self._density, 1e-3)
        return round(max(SHORTEST_NS, min(affordable, self._longest_ns)))

    @property
    def _density(self) -> float:
        """Cost for each nanosecond of a window."""
        return self._cost / self._length if self._length else 1.0


class StallBackoff:
    """Backs off from a target whose breakpoints could not be set or removed in time."""

    def __init__(self) -> None:
        self.not_before = 0
        """No window is to open until then."""
        self._count = 0.0

    def note(self, nanoseconds: int) -> None:
        """Takes the time for which the target stayed armed outside its window."""
        if nanoseconds > _LATE_NS:
            self.not_before = time.monotonic_ns() + _BACK_OFF * nanoseconds
        if nanoseconds <= _STALL_NS:
            self._count = max(0.0, self._count - _FORGIVEN)
        else:
            self._count += 1
            if self._count > _STALLS_TO_STOP - 1:
                raise CannotProbe(_STALLED.format(seconds=nanoseconds / 1e9))
