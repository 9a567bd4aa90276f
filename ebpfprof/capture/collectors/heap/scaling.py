"""Scales each thread's calls in a window up to the time between windows.

A thread that the probes hardly slow is scaled by wall time. One that they hold up is scaled by CPU
time: what it used between the windows, over what it had to itself in one.
"""

import math
from collections import deque

from msgspec import Struct, field

from ebpfprof.capture.collectors.heap.own_time import (
    AllocatorSamples,
    Bounded,
    Moment,
    Prices,
    ThreadTiming,
)
from ebpfprof.capture.probes.probe import Window
from ebpfprof.common.arrays import Rows
from ebpfprof.common.units import MILLISECOND

_MAIN = 0.25
"""A thread with this share of its process's CPU time is always scaled by its own CPU time."""
_SHORTEST_WINDOW_NS = MILLISECOND // 2
_LUCK = 3
"""A window stands for at most this many times what its chance of meeting a thread would give."""
_MEMORY, _EDGE_MEMORY = 0.9, 0.7
_EDGES = 9
_MOST_THREADS = 4096


class _Thread(Struct):
    met: Moment
    window: int
    """The last of its process's windows that met it, that is, in which it hit a probe."""
    open_ns: int = 0
    """For how long those windows had been open by then."""
    owed_ns: float = 0
    """CPU time from before then, for which no window stands yet."""
    edge_ns: float = MILLISECOND
    edges: deque[float] = field(default_factory=lambda: deque(maxlen=_EDGES))
    """What it computed at the edges of the last windows that met it."""
    samples: AllocatorSamples = field(default_factory=AllocatorSamples)
    load: float = 0
    """The share of the time for which it had a CPU, between the last two windows that met it."""
    meetings: float = 0
    expected: float = 0
    """The recent windows that met it, and those that would have if it never stopped allocating."""
    counted_ns: float = 0
    """The CPU time for which the windows that met it stand."""

    def always_allocates(self, further_windows: int = 0) -> bool:
        """Whether waiting for a CPU explains the windows that missed it."""
        luck = _LUCK * math.sqrt(self.meetings * (1 - self.load))
        return self.meetings + luck >= self.expected + self.load * further_windows


class ThreadScaler:
    """Scales one process's threads. `rows` are the `struct thread_timing`s of one window."""

    def __init__(self) -> None:
        self._threads: dict[int, _Thread] = {}
        self._samples = AllocatorSamples()
        self._windows = self._open_ns = 0
        self._recent = 0.0, 0.0
        """CPU time and wall time."""
        self._owed_ns = 0.0
        """The process's CPU time for which no window stands."""

    def scales(self, window: Window, rows: Rows, cpu_ns: int, prices: Prices) -> dict[int, Bounded]:
        """By thread id. `cpu_ns` is what the process has used since the window before."""
        self._owed_ns += cpu_ns
        self._windows += 1
        self._open_ns += window.end - window.start
        period, seen = max(window.end - window.since, 1), {}
        self._recent = _MEMORY * self._recent[0] + cpu_ns, _MEMORY * self._recent[1] + period
        for row in rows:
            tid = int(row["tid"])
            thread = self._thread(tid, Moment.of(row["first"]), period)
            thread.samples.count(row["thread_samples"])
            self._samples.count(row["process_samples"])
            seen[tid] = thread, ThreadTiming(row, window, prices, thread.met, thread.edge_ns)
        held_up = any(timing.slowed for _, timing in seen.values())
        scales = {}
        for tid, (thread, timing) in seen.items():
            load = min(timing.between.cpu / max(timing.between.time, 1), 1)
            main = load >= _MAIN * self._load
            thread.load, thread.meetings = load, _MEMORY * thread.meetings + 1
            thread.expected = _MEMORY * thread.expected + load * (self._windows - thread.window)
            if main or timing.slowed:
                scales[tid] = self._by_cpu_time(thread, timing, period, load, main)
            else:
                scales[tid] = self._by_wall_time(timing, period, held_up)
            self._note_met(thread, timing.last)
            thread.edge_ns = max(_EDGE_MEMORY * thread.edge_ns, timing.longest_edge)
        self._forget_some()
        return scales

    def own_ns(self, window: Window, rows: Rows, prices: Prices) -> Bounded:
        """The CPU time that its threads had to themselves, from their first hits to their last."""
        times = [
            ThreadTiming(row, window, prices, Moment(0, 0, 0), MILLISECOND).own_ns(self._samples)
            for row in rows
        ]
        return Bounded(*map(sum, zip(Bounded(0, 0, 0), *times, strict=True)))

    def skip_armed(self, rows: Rows) -> None:
        """Passes over a time in which the probes stayed armed, which needs no scaling."""
        self._owed_ns = 0
        for tid, last in zip(rows["tid"].tolist(), map(Moment.of, rows["last"]), strict=True):
            thread = self._threads.setdefault(tid, _Thread(last, 0))
            self._note_met(thread, last)
            thread.owed_ns = 0
        self._forget_some()

    def take_arrears(self, end: int) -> dict[int, float]:
        """By thread id: the share by which its counts fall short, as the last windows missed it."""
        owed = {
            tid: thread.owed_ns + thread.load * max(end - thread.met.time, 0)
            for tid, thread in self._threads.items()
            if thread.counted_ns
            and thread.load >= _MAIN * self._load
            and thread.always_allocates(self._windows - thread.window)
        }
        used, self._owed_ns = min(self._owed_ns / max(sum(owed.values()), 1), 1), 0
        return {tid: used * ns / self._threads[tid].counted_ns for tid, ns in owed.items()}

    @property
    def _load(self) -> float:
        return max(self._recent[0], 1) / self._recent[1]

    def _note_met(self, thread: _Thread, moment: Moment) -> None:
        thread.met, thread.window, thread.open_ns = moment, self._windows, self._open_ns

    def _forget_some(self) -> None:
        if len(self._threads) > _MOST_THREADS:
            by_age = sorted(self._threads.items(), key=lambda item: item[1].met.time)
            self._threads = dict(by_age[-_MOST_THREADS // 2 :])

    def _thread(self, tid: int, first: Moment, period: int) -> _Thread:
        known = self._threads.get(tid)
        if known is None or known.met.cpu > first.cpu:
            # All that is known is its life's average, and that it used no more than its process.
            cpu = min(first.cpu, round(self._owed_ns))
            wall = round(self._owed_ns / self._load)
            sleeps = first.sleeps * cpu / max(first.cpu, 1)
            earlier = first.since(Moment(wall, cpu, math.floor(sleeps + 0.5)))
            since = min(wall / period / self._windows, 1)
            window, open_ns = (round(n * (1 - since)) for n in (self._windows, self._open_ns))
            known = self._threads[tid] = _Thread(earlier, window, open_ns)
        return known

    def _by_wall_time(self, seen: ThreadTiming, period: int, held_up: bool) -> Bounded:
        self._owed_ns = max(self._owed_ns - seen.between.cpu, 0)
        scale = period / (seen.length - seen.taken)
        # If it waits for a thread that is held up, its wake-ups are the better clock.
        by_wake_ups = seen.between.sleeps / (seen.sleeps + 1) if held_up else 0
        return Bounded(period / seen.length, scale, max(scale, by_wake_ups))

    def _by_cpu_time(
        self, thread: _Thread, seen: ThreadTiming, period: int, load: float, main: bool
    ) -> Bounded:
        owed = thread.owed_ns + seen.between.cpu
        samples = thread.samples if seen.gaps_tell else thread.samples.with_prior(self._samples)
        own = seen.own_ns(samples)
        thread.edges.append(seen.edges_ns)
        if seen.amid:
            # A burst that began while the breakpoints were being set was held up until the window
            # opened. If this thread's calls usually come in bursts, it computed before too.
            usual = sorted(thread.edges)[(len(thread.edges) - 1) // 2]
            most = usual + 2 * sum(thread.edges) / len(thread.edges)
            own = Bounded(own.low, own.likely + usual, own.high + most)
        # First by the chance of meeting it, since its other CPU time may be spent on other things.
        if seen.amid:
            usual_period = seen.between.time / max(self._windows - thread.window, 1)
            stands_for = max(period, usual_period) * min(_LUCK * load, 1)
        else:
            exposed = seen.length - seen.taken, min(seen.length, _SHORTEST_WINDOW_NS), own.likely
            stands_for = period * own.likely / max(exposed)
        if main:
            # Bursts are met by luck. Had it been busy with other things, windows would show it.
            exposed_ns = load * (self._open_ns - thread.open_ns)
            by_luck = owed * _LUCK * own.likely / max(exposed_ns, 1) if seen.woke else 0
            stands_for = min(max(stands_for, by_luck, load * period), owed)
        weight = seen.weight if seen.amid else 1
        # The thread's own clock is the finer one.
        stands_for = surely = min(weight * stands_for, max(self._owed_ns, owed))
        if steady := main and not seen.woke and thread.always_allocates():
            stands_for = weight * owed
        self._owed_ns = max(self._owed_ns - stands_for, 0)
        thread.owed_ns = min(max(owed - stands_for, 0), math.inf if steady else _LUCK * period)
        thread.counted_ns += stands_for

        low = 1 + min(surely, stands_for) / own.high
        if not seen.amid:  # Windows meet the beginnings of bursts, which may hold all their calls.
            low = min(low, max(period / seen.length, load * low))
        high = 1 + max(weight * seen.between.cpu, stands_for) / own.low
        return Bounded(low, 1 + stands_for / own.likely, high)
