"""`--max-overhead`: one budget, which every collector draws on.

It is a share of the CPU time that the targets would have used alone, so an idle target earns
nothing. Collectors book what the targets pay for them, and that is the overhead that is shown.
"""

import time
import weakref
from collections import Counter
from collections.abc import Callable, Mapping

from ebpfprof.common.collector_spec import CollectorSpec
from ebpfprof.common.collectors import COLLECTORS
from ebpfprof.common.units import SECOND

Clock = Callable[[], int]

TRACKING = CollectorSpec("tracking", "", priority=0, cap=1 / 12)
"""What the targets pay for the events that report their mappings."""
FORKS = CollectorSpec("forks", "", priority=60)
"""What the targets pay at each fork, exec, exit and mapping."""
_UNRANKED = CollectorSpec("", "")
_SPECS = {spec.name: spec for spec in (TRACKING, FORKS, *COLLECTORS)}
_RANKS = {name: spec.priority for name, spec in _SPECS.items() if spec.priority is not None}
PRIORITY = tuple(sorted(_RANKS, key=_RANKS.__getitem__))
AIM = 0.9
"""The share of the limit to aim at. Costs are estimates, and are booked after they are paid."""
_DENSE_CAP = 1 / 3
"""The share of the budget for costs that delay a request, so that under 1% of requests wait."""
_MEMORY = 0.8
"""The weight that past costs keep after a second."""
_LEAST_CPU_NS = SECOND // 100
"""One sampling period. Less CPU time cannot be measured, so no share of it is computed."""
_MOST_OF_CPU = 0.95
"""An estimated cost is not believed beyond this share of the CPU time that it is part of."""


def growth(costs: Mapping[str, float], cpu_ns: float) -> dict[str, float]:
    """By how much each cost has raised a CPU time that includes them all."""
    total, cpu_ns = sum(costs.values()), max(cpu_ns, _LEAST_CPU_NS)
    believed = min(total, _MOST_OF_CPU * cpu_ns)
    factor = believed / total / (cpu_ns - believed) if believed > 0 else 0.0
    return {name: cost * factor for name, cost in costs.items()}


class _RecentCosts:
    """Costs and CPU time of the last few seconds in which the target ran.

    On a light load costs come seldom. If they faded in between, others would spend the same credit.
    """

    def __init__(self) -> None:
        self.costs: dict[str, float] = {}
        self.cpu_ns = 0.0

    def add(self, costs: Mapping[str, float], cpu_ns: float, wall_ns: float) -> None:
        kept = _MEMORY ** (min(cpu_ns, wall_ns) / SECOND)
        self.costs = {name: kept * self.costs.get(name, 0) + new for name, new in costs.items()}
        self.cpu_ns = kept * self.cpu_ns + cpu_ns


class Budget:
    """`advance` is for the main thread. A collector is charged from one thread only."""

    def __init__(
        self, limit: float | None, idle_share: float = 0.0, clock: Clock = time.monotonic_ns
    ) -> None:
        """`idle_share` of one core goes to the heap's probes however little the targets run."""
        self.limit, self.idle_share, self.clock = limit, idle_share, clock
        self.cpu_ns = 0
        """The CPU time of all targets since the run began."""
        self.spent: dict[str, float] = {}
        """Each collector's recent overhead."""
        self._costs: Counter[str] = Counter()
        self._booked: dict[str, int] = {}
        self._recent, self._advanced_at = _RecentCosts(), clock()
        self._buckets: weakref.WeakValueDictionary[tuple[str, int | None], TokenBucket] = (
            weakref.WeakValueDictionary()
        )
        self._idle_earners: weakref.WeakSet[TokenBucket] = weakref.WeakSet()

    @property
    def spent_in_all(self) -> dict[str, float]:
        """Each collector's overhead since the run began."""
        return growth(self._booked, self.cpu_ns)

    def charge(self, collector: str, nanoseconds: float) -> None:
        """Books CPU time that the targets have paid."""
        self._costs[collector] += round(nanoseconds)

    def advance(self, cpu_ns: int) -> None:
        """The targets have used this much more CPU time, with what they paid for us."""
        now, before, self._booked = self.clock(), self._booked, dict(self._costs)
        new = {name: cost - before.get(name, 0) for name, cost in self._booked.items()}
        self._recent.add(new, cpu_ns, now - self._advanced_at)
        self._advanced_at, self.cpu_ns = now, self.cpu_ns + cpu_ns
        self.spent = growth(self._recent.costs, self._recent.cpu_ns)

    def share_of(self, collector: str, pid: int | None = None) -> float | None:
        """The share that collectors of higher priority leave, in one process or in all."""
        if self.limit is None:
            return None

        def spent_by(names: tuple[str, ...]) -> float:
            own = ((name, self._buckets.get((name, pid)) if pid else None) for name in names)
            return sum(local.spent if local else self.spent.get(name, 0) for name, local in own)

        whole, spec = AIM * self.limit, _SPECS.get(collector, _UNRANKED)
        place = PRIORITY.index(collector) if collector in PRIORITY else len(PRIORITY)
        # What tracking borrows for a program's start, it repays from its own part.
        tracking = min(spent_by(PRIORITY[:1]), whole * TRACKING.cap) if place else 0
        left = max(0.0, whole - tracking - spent_by(PRIORITY[1:place]))
        if spec.greedy:
            # Reserve up to half for those of lower priority: a little more than they spend, so
            # that one which has been starved can recover.
            left -= min(left / 2, spent_by(PRIORITY[place + 1 :]) + left / 10)
        return min(left, whole * spec.cap)

    def allowance(
        self, collector: str, pid: int | None = None, cpu: Clock | None = None
    ) -> "TokenBucket":
        """A bucket for all targets, or for the process `pid` whose CPU clock is `cpu`."""
        bucket = TokenBucket(self, collector, pid, cpu or (lambda: self.cpu_ns))
        self._buckets[collector, pid] = bucket
        if _SPECS.get(collector, _UNRANKED).earns_when_idle:
            self._idle_earners.add(bucket)
        return bucket

    def idle_share_of(self, bucket: "TokenBucket") -> float:
        return self.idle_share / len(self._idle_earners) if bucket in self._idle_earners else 0.0


class TokenBucket:
    """A token bucket that the target's own CPU time fills. Debt is repaid in full."""

    def __init__(self, budget: Budget, collector: str, pid: int | None, cpu: Clock) -> None:
        self._budget, self._collector, self._pid, self._cpu = budget, collector, pid, cpu
        self._refilled_at, self._cpu_read, self._unsettled = budget.clock(), cpu(), 0.0
        self._recent = _RecentCosts()
        self._ran_ns = self._lasted_ns = 0.0
        self.credit = 0.0
        """Nanoseconds that the collector may still take. Without a limit it means nothing."""
        self.capacity = (budget.limit or 1) * AIM * SECOND
        """The most credit that is saved up."""
        self.cpu_ns = 0
        """The CPU time that the target has used since the bucket was made."""
        self.earned = 0.0

    @property
    def share(self) -> float | None:
        return self._budget.share_of(self._collector, self._pid)

    @property
    def spent(self) -> float:
        """The recent overhead."""
        return sum(growth(self._recent.costs, self._recent.cpu_ns).values())

    @property
    def load(self) -> float:
        """The cores that the target has lately used."""
        return self._ran_ns / self._lasted_ns if self._lasted_ns else 1.0

    @property
    def income(self) -> float:
        """The credit that a nanosecond of wall time has lately brought."""
        return max((self.share or 0) * self.load, self._budget.idle_share_of(self))

    def charge(self, nanoseconds: float) -> None:
        self._budget.charge(self._collector, nanoseconds)
        self._unsettled += nanoseconds
        self.credit -= nanoseconds

    def reset(self, credit: float, capacity: float | None = None) -> None:
        self.credit, self.capacity = credit, self.capacity if capacity is None else capacity

    def slow_down_after(self, dense_ns: float) -> None:
        """Charges again for a cost that came all at once, so that such costs stay rare."""
        most = _DENSE_CAP * AIM * (self._budget.limit or 1)
        self.credit -= dense_ns * max(0.0, (self.share or 0) / most - 1)

    def refill(self) -> None:
        now, cpu = self._budget.clock(), max(self._cpu(), self._cpu_read)
        wall_ns, cpu_ns = now - self._refilled_at, cpu - self._cpu_read
        self._recent.add({self._collector: self._unsettled}, cpu_ns, wall_ns)
        kept = _MEMORY ** (wall_ns / SECOND)
        self._ran_ns = kept * self._ran_ns + cpu_ns
        self._lasted_ns = kept * self._lasted_ns + wall_ns
        own_ns = max(0.0, cpu_ns - self._unsettled)
        earned = max((self.share or 0) * own_ns, self._budget.idle_share_of(self) * wall_ns)
        self.credit = min(self.capacity, self.credit + earned)
        self.cpu_ns, self.earned = self.cpu_ns + cpu_ns, self.earned + earned
        self._refilled_at, self._cpu_read, self._unsettled = now, cpu, 0.0
