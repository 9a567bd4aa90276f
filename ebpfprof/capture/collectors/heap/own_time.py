"""The CPU time that a thread had to itself in a window, between the probes' traps.

Two clocks tell it. The gaps between hits, less the traps, are right where calls are far apart. But
code runs cold after a trap, which drowns gaps of some tens of nanoseconds. There the CPU samples
from between the windows tell more: a call spends much the same time in the allocator's entry
points whoever makes it, so their share of the samples gives the time from one call to the next.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from ebpfprof.capture.probes.probe import Window
from ebpfprof.common.units import MILLISECOND

_QUANTILES = np.linspace(-3, 3, 13)[:, None]
_CALL_NS = 1.6 * np.exp(0.8 * _QUANTILES)
"""The prior for the time per hit in the allocator's entry points, at each quantile."""
_SLOWER_CALLS: dict[str | None, float] = {"musl": 10}
"""musl has no fast path, and checks its metadata at each call."""
_COOLING_NS = 150
"""Calls that are further apart than this find the allocator's code and data colder."""
_LEAST_CALL_NS = 0.4
_SLOW_CALL_NS = 25
_USUAL_TRAP_NS = 1000
"""Where a trap takes longer, as in an emulator, calls are taken to be that much slower too."""
_COLD_SHARE, _COLD_SPREAD = 0.1, 0.55
"""What the code after a trap usually loses, as a share of it, and the spread in logarithms."""
_CLEAR_GAPS = 4
_NOISE_SHARE = 0.02
_COLD_START_NS = 50_000
"""What a thread can lose to cold caches when it has just got its CPU."""
_UNLIKELY = 0.05
"""The quantile for one window's lower bound. The sum of many windows is far surer."""
_CANDIDATES = np.linspace(math.log(1e-4), 0, 96)
"""Logarithms of the own time's share of the most that it can be."""
_LONGEST_BURST_NS = 5 * MILLISECOND
_TELLING_NS = 300_000
_SLOWED = 0.25
_IMPOSSIBLE = 50
_MEMORY = 0.98
_PRIOR_SAMPLES = 3


class Bounded(NamedTuple):
    low: float
    likely: float
    high: float


class Prices(NamedTuple):
    trap_ns: float
    allocator: str | None


class Moment(NamedTuple):
    """A thread's wall time, CPU time and number of sleeps."""

    time: int
    cpu: int
    sleeps: int

    @classmethod
    def of(cls, moment: np.void) -> "Moment":
        return cls(*(int(moment[name]) for name in cls._fields))

    def since(self, earlier: "Moment") -> "Moment":
        return Moment(*(max(now - then, 0) for now, then in zip(self, earlier, strict=True)))


class AllocatorSamples(Struct):
    """Recent CPU samples: those in the allocator's entry points, and all."""

    inside: float = 0
    all: float = 0
    _counted: tuple[int, int] = (0, 0)

    def count(self, counts: np.void) -> None:
        """Takes the kernel's running totals. The past fades, as a program's phases change."""
        inside, every = int(counts["inside"]), int(counts["all"])
        if every > self._counted[1]:
            self.inside = _MEMORY * self.inside + max(inside - self._counted[0], 0)
            self.all = _MEMORY * self.all + every - self._counted[1]
            self._counted = inside, every

    def with_prior(self, process: "AllocatorSamples") -> "AllocatorSamples":
        """A thread with few samples is taken to be like its process."""
        weight = max(1 - self.all / max(process.all, 1), 0) / (1 + self.all / _PRIOR_SAMPLES) ** 2
        return AllocatorSamples(
            self.inside + weight * process.inside, self.all + weight * process.all
        )

    def support(self, hit_ns: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """The log-likelihood of each of these times from one hit to the next."""
        shares = np.minimum(_CALL_NS * np.sqrt(1 + hit_ns / _COOLING_NS) / hit_ns, 0.99)
        logs = self.inside * np.log(shares) + (self.all - self.inside) * np.log1p(-shares)
        logs -= _QUANTILES**2 / 2 + _IMPOSSIBLE * (hit_ns < _CALL_NS)
        support: np.ndarray[Any, Any] = np.logaddexp.reduce(logs)
        return support

    @property
    def least_share(self) -> float:
        return max(self.inside - 2 * math.sqrt(self.inside), 0) / max(self.all, 1)

    @property
    def most_share(self) -> float:
        return min((self.inside + 2 * math.sqrt(self.inside) + 3) / (self.all + 1), 1)


class ThreadTiming:
    """One thread in one window, from a `struct thread_timing` and when it was last met."""

    def __init__(
        self, record: np.void, window: Window, prices: Prices, met: Moment, usual_edge: float
    ) -> None:
        """`usual_edge` is the longest that the thread has lately computed at a window's edge."""
        trap_ns = prices.trap_ns
        row = dict(zip(record.dtype.names or (), record.item(), strict=True))
        first, self.last = Moment.of(record["first"]), Moment.of(record["last"])
        self.between = first.since(met)
        self.hits: int = max(row["hits"], 1)
        self.length = max(window.end - window.start, 1)
        self.sleeps = self.last.sleeps - first.sleeps

        # On malloc's fast path the exit follows the entry so closely that the gap is one trap.
        fastest = min(row["least_gap_ns"] or trap_ns, 2 * trap_ns)
        trap = min(row["bare_ns"] / row["bare"] if row["bare"] else trap_ns, 1.25 * fastest)
        self._slowness = max(trap / _USUAL_TRAP_NS, 1) * _SLOWER_CALLS.get(prices.allocator, 1)
        emulated = max(self.hits - 1 - row["stepped"], 0)
        self._traps = emulated * trap + row["stepped_ns"] + trap
        self._usual_cold = _COLD_SHARE * self._traps + _COLD_START_NS / 10 * self.sleeps
        self.taken = min(row["programs_ns"] + self._traps, self.length)
        """The time that the probes took."""
        self._within = row["gaps_ns"] + trap - self._traps
        cheapest = emulated * (min(fastest, trap) + trap) / 2 + row["stepped_ns"] / 2
        most_within = max(row["gaps_ns"] - cheapest, _NOISE_SHARE * self._traps)

        burst = _usual_burst(self.between, first)
        waited, rest = max(first.time - window.start, 0), max(window.end - self.last.time, 0)
        head, tail = min(max(row["head_ns"], 0), waited), min(row["tail_ns"] or burst, rest)
        running = head == waited  # when the window opened
        self.woke = burst < _LONGEST_BURST_NS and (not running or self.sleeps > 0)
        likely_head = max(head - _COLD_START_NS, 0)
        likely_tail = max(tail - _COLD_START_NS, 0) if row["tail_ns"] else min(likely_head, tail)
        self.amid = not (self.woke or likely_head)
        """The window opened among its calls, so they are a fair sample of its time."""
        if self.amid and not row["tail_ns"]:  # It was preempted, or else it computed.
            tail = min(tail, 2 * usual_edge)
        self.longest_edge = max(head, tail if row["tail_ns"] else 0)
        self.edges_ns = likely_head + likely_tail
        # Waking up and going to sleep are much of a short burst, though no hit shows them.
        self._waking = min(burst / 3, _COLD_START_NS / 5) if self.woke else 0
        self._most = most_within + head + tail
        self._ended = rest > _COLD_START_NS and bool(row["tail_sleeps"] or not row["tail_ns"])
        whole = self.woke and self._ended and not running
        self._whole_bursts = (self.sleeps + 1) * burst if whole else 0

    @property
    def slowed(self) -> bool:
        """Whether the probes slowed it so much that its wall time says little."""
        return self.taken > _SLOWED * self.length

    @property
    def weight(self) -> float:
        """Less than 1 if it ran too briefly for its pace to be told."""
        taken = self.taken if self.hits > 1 else 0  # One hit has no gap to measure.
        return min((taken + max(self._within, 0) + self.edges_ns) / _TELLING_NS, 1) ** 2

    @property
    def gaps_tell(self) -> bool:
        """Its calls are so far apart that cold caches cannot account for the gaps."""
        return self._within > _CLEAR_GAPS * self._usual_cold

    def own_ns(self, samples: AllocatorSamples) -> Bounded:
        edges = self.edges_ns
        if samples.least_share:  # Interrupts and a hypervisor can pass for a long computation.
            edges = min(edges, self.hits * self._slowness * _SLOW_CALL_NS / samples.least_share)
        low, likely = self._posterior(samples, edges)
        # If the window ended among its calls, those that it missed may have come as densely.
        low += edges * self._ended
        low = max(low, self.hits * _LEAST_CALL_NS / samples.most_share)
        likely += edges + self._waking
        if 0 < self._whole_bursts < 2 * self._most:  # They may well be of the usual length.
            likely = min(max(self._whole_bursts, low), self._most)
            low = max(low, likely / 2)
        return Bounded(min(low, likely), likely, max(self._most, likely))

    def _posterior(self, samples: AllocatorSamples, edges: float) -> tuple[float, float]:
        """The least and the likely time between the first hit and the last, by Bayes' rule."""
        noise = _NOISE_SHARE * self._traps
        measured = max(self._within, noise) + noise
        logs = _CANDIDATES + math.log(measured)
        cold = measured + noise - np.exp(logs)
        usual_cold = self._usual_cold + measured / 20
        surprise = np.log(cold / usual_cold) / _COLD_SPREAD
        support = samples.support((np.exp(logs) + edges) / self.hits / self._slowness)
        belief = support - surprise**2 / 2 - np.log(cold)
        weights = np.exp(belief - belief.max())
        weights /= weights.sum()
        least = logs[weights.cumsum().searchsorted(_UNLIKELY)]
        return math.exp(least), math.exp(weights @ logs)


def _usual_burst(lately: Moment, ever: Moment) -> float:
    """The CPU time from one sleep to the next."""
    if lately.sleeps:
        return lately.cpu / lately.sleeps
    too_soon_to_tell = lately.cpu * ever.sleeps < ever.cpu
    return ever.cpu / ever.sleeps if ever.sleeps and too_soon_to_tell else math.inf
