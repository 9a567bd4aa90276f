"""How long a window is to be, from what the last few cost."""

import random

from ebpfprof.units import MILLISECOND

SHORTEST_NS = MILLISECOND
MOST_DELAY_NS = 5 * MILLISECOND
"""What one window may take from each of the target's threads."""
_LONGEST_NS = 100 * MILLISECOND
_SAVING_NS = 200 * MILLISECOND
_MEMORY = 0.8


class Sizing:
    def __init__(self) -> None:
        self._cost = self._length = self._basis = 0.0

    def learn(self, cost: float, length: float, basis: float) -> None:
        self._cost = _MEMORY * self._cost + cost
        self._length = _MEMORY * self._length + length
        self._basis = _MEMORY * self._basis + basis

    def costs_less_than(self, share: float) -> bool:
        """Of the target's time, while the probes are armed."""
        return self._cost < share * self._basis

    @property
    def most_cost(self) -> float:
        """Threads that run side by side are delayed side by side."""
        return MOST_DELAY_NS * max(1.0, self._density)

    def credit_to_open(self, share: float) -> float:
        """Arming and disarming cost as much as a short window, so it saves up for a long one."""
        saved = min(0.7 * self.most_cost, share * _SAVING_NS * max(1.0, self._density))
        return max(SHORTEST_NS * self._density, saved) * random.uniform(0.5, 1.5)

    def length(self, credit: float) -> int:
        """Fixed in advance: a window that ended on what it saw would under-count busy times."""
        affordable = min(credit, 0.8 * self.most_cost) / max(self._density, 1e-3)
        longest = max(MOST_DELAY_NS, min(_LONGEST_NS, self._length))
        return round(max(SHORTEST_NS, min(affordable, longest)))

    @property
    def _density(self) -> float:
        """Cost for each nanosecond of a window."""
        return self._cost / self._length if self._length else 1.0
