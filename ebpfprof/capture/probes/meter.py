"""Charges what BPF has counted of one collector's probes in one process to its token bucket."""

from typing import Any, NamedTuple

from ebpfprof.capture.budget import TokenBucket

_NO_ALARM = 2**64 - 1


class Reading(NamedTuple):
    """Totals since the probes were first set."""

    hits: int
    cost_ns: int
    cpu_ns: int
    earned_ns: int

    def since(self, earlier: "Reading") -> "Reading":
        return Reading(*(now - then for now, then in zip(self, earlier, strict=True)))


class Meter:
    def __init__(self, allowance: TokenBucket, window: Any) -> None:
        """`window` is the process's `struct window`, shared with BPF."""
        self.allowance, self._window = allowance, window
        self._cost = 0

    @property
    def last_hit(self) -> int:
        return int(self._window["last_hit"])

    def read(self) -> Reading:
        allowance, cost = self.allowance, int(self._window["cost"])
        allowance.charge(cost - self._cost)
        self._cost = cost
        allowance.refill()
        return Reading(int(self._window["hits"]), cost, allowance.cpu_ns, round(allowance.earned))

    def set_alarm(self, after_cost: float | None) -> None:
        """BPF wakes the arming thread when the probes have taken this much since the last read."""
        limit = _NO_ALARM if after_cost is None else self._cost + max(0, int(after_cost))
        self._window["alarm"] = limit
