"""Decides which process gets the next snapshot, and when."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from ebpfprof.capture.collectors.snapshots.growth import GrowthWatch
from ebpfprof.capture.collectors.snapshots.series import Series
from ebpfprof.common.units import SECOND

P = TypeVar("P")


class Pace(NamedTuple):
    interval_ns: int
    """The shortest time between two snapshots of a process."""
    duty: float
    """The share of one core that snapshots may take."""
    look_ns: int
    """How often the processes' sizes are read."""
    least_growth: int
    """In each half of some time."""
    all_targets: bool = False
    """Those that do not grow get snapshots too."""


LEAKS = Pace(SECOND * 3 // 2, 0.5, SECOND, 32 << 10, all_targets=True)
ATTACHED = Pace(SECOND * 3 // 2, 0.1, SECOND, 32 << 10)
DAEMON = Pace(15 * SECOND, 0.01, 15 * SECOND, 1 << 20)
MOST_SERIES = 16
_INTERVALS_IN_SPAN = 16
_LONGEST_INTERVAL_NS = 3600 * SECOND
_SAVED_NS = 20 * SECOND
"""For how long the duty may be saved up."""
_FEWEST_TO_END = 12
_HALVES_TO_END = 6


@dataclass
class Watched:
    growth: GrowthWatch
    series: Series | None = None
    due: int = 0
    began: int = 0
    ends_after: int = 0
    """Growth as slow as that which began the series needs this long to show again."""
    given_up: bool = False
    failures: int = 0
    number: int = field(default_factory=itertools.count(1).__next__)


class Schedule(Generic[P]):
    def __init__(self, pace: Pace) -> None:
        self.pace = pace
        self.watched: dict[P, Watched] = {}
        self.left_out: set[P] = set()
        """Those that should have had snapshots, and found no room."""
        self._rested_at = 0
        """When the CPU time of the snapshots so far has been earned."""

    def look(self, now: int, sizes: Mapping[P, int], may_read: Callable[[P], bool]) -> None:
        """`sizes` has the anonymous memory of all processes."""
        known = self.watched
        self.watched = {each: known.get(each) or Watched(self._new_watch()) for each in sizes}
        for process, size in sizes.items():
            self.watched[process].growth.add(now, size)
        idle = (each for each, w in self.watched.items() if not (w.series or w.given_up))
        halves = {each: self.watched[each].growth.half_ns for each in idle}
        waiting = [
            p for p, half in halves.items() if (half or self.pace.all_targets) and may_read(p)
        ]
        self.left_out = set()
        for process in sorted(waiting, key=self._gain, reverse=True):
            if self._make_room(process, grows=bool(halves[process])):
                watched = self.watched[process]
                watched.series, watched.began, watched.due = Series(), now, now
                watched.ends_after = now + _HALVES_TO_END * halves[process]
            else:
                self.left_out.add(process)

    def next(self, now: int) -> P | None:
        """If there is no time for all, those that grow go first."""
        due = [each for each, w in self.watched.items() if w.series and w.due <= now]
        if not due or now < self._rested_at:
            return None
        chosen = min(
            due, key=lambda p: (self._gain(p) < self.pace.least_growth, self.watched[p].due)
        )
        watched = self.watched[chosen]
        interval = max(self.pace.interval_ns, (now - watched.began) // _INTERVALS_IN_SPAN)
        watched.due = now + min(interval, _LONGEST_INTERVAL_NS)
        return chosen

    def spend(self, began: int, cpu_ns: int) -> None:
        self._rested_at = max(self._rested_at, began - _SAVED_NS) + round(cpu_ns / self.pace.duty)

    def end_if_settled(self, watched: Watched, now: int) -> None:
        gain = watched.growth.gain_since((watched.began + now) // 2)
        enough = watched.series and len(watched.series.times) >= _FEWEST_TO_END
        if enough and now >= watched.ends_after and gain < self.pace.least_growth:
            watched.series, watched.growth = None, self._new_watch()

    def _make_room(self, process: P, grows: bool) -> bool:
        running = [each for each, watched in self.watched.items() if watched.series]
        if len(running) < MOST_SERIES:
            return True
        weakest = min(running, key=self._gain)
        if grows and self._gain(process) > 2 * self._gain(weakest):
            self.watched[weakest].series = None
            return True
        return False

    def _gain(self, process: P) -> int:
        return self.watched[process].growth.recent_gain

    def _new_watch(self) -> GrowthWatch:
        return GrowthWatch(2 * self.pace.look_ns, self.pace.least_growth)
