"""Shares `--max-overhead` between the collectors."""

from ebpfprof.kernel.bpf import BpfObject

PRIORITY = ("cpu", "gc", "managed", "locks", "off_cpu", "heap")
_SHARING = ("locks", "off_cpu")
"""They leave those after them what those spend, up to half."""


def rank(collector: str) -> int:
    return PRIORITY.index(collector) if collector in PRIORITY else len(PRIORITY)


class Budget:
    def __init__(self, limit: float | None, core: BpfObject) -> None:
        self._limit = limit
        self._costs = core.maps["costs"]
        self.spent: dict[str, float] = {}
        """Each collector's own estimate of the share of the target's time that it takes."""

    def left_for(self, collector: str) -> float | None:
        """What the collectors before it have left, or None if there is no limit."""
        if self._limit is None:
            return None
        earlier = PRIORITY[: rank(collector)]
        left = max(0.0, self._limit - sum(self.spent.get(name, 0.0) for name in earlier))
        later = PRIORITY[rank(collector) + 1 :] if collector in _SHARING else ()
        return left - min(sum(self.spent.get(name, 0.0) for name in later), left / 2)

    def charged(self, profile_id: int) -> tuple[int, int]:
        """The calls and nanoseconds that BPF programs have charged to a profile so far."""
        per_cpu = self._costs.get(profile_id)
        return int(per_cpu["calls"].sum()), int(per_cpu["nanoseconds"].sum())

    def bpf_seconds(self) -> float:
        return sum(self.charged(profile)[1] for profile in range(self._costs.entries)) / 1e9
