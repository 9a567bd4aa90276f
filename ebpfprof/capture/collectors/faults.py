"""Page faults. They show who grows resident memory.

Totals are the kernel's own counts. Stacks come from events on the threads that fault, which stay
open while the allowance pays for them. If it does not, or if other processes fault much, they open
in windows at random intervals. The samples of a window also stand for the gap before it.

The census lists the threads that fault. The fuse is credit that BPF spends; at zero it stops
taking stacks and wakes us.
"""

import contextlib
import random
import resource
import time
from collections.abc import Iterator

import numpy as np

from ebpfprof.capture.collectors.collector import Collector
from ebpfprof.capture.collectors.fault_events import (
    EVENTS_PER_THREAD,
    SWITCH_PERIOD,
    Counts,
    DutyCycle,
    FaultEvents,
    HostFaults,
)
from ebpfprof.capture.context import Context
from ebpfprof.capture.kernel import prices
from ebpfprof.capture.kernel.costs import charged
from ebpfprof.capture.kernel.timer import Timer
from ebpfprof.capture.process.deferred import DEFERRAL_NS
from ebpfprof.common.units import MILLISECOND, SECOND

_FIRST_CREDIT_NS = MILLISECOND
"""A program takes hundreds of faults before it has earned anything."""
_LEAST_CREDIT_NS = 200_000
"""With less, windows would open and close too often."""
_CYCLE_NS = 100 * MILLISECOND
_BUSY_HOST_SHARE = 0.3
"""Of a cycle: the longest window while other processes fault much."""
_OWN_SHARE = 0.01
"""Of a core, for the census and for opening events. With many threads, cycles get longer."""
_MOST_THREADS = 128
_LONGEST_PERIOD = 512
_USUAL_WALK_NS = 2000
_SLACK = 1.4
"""A stack may stand for this many periods of faults, or chance would leave many skipped."""
_DEFERRAL_SPACING_NS = 50 * MILLISECOND
_UNLIMITED_DEFERRAL_SPACING_NS = MILLISECOND
_ENDLESS = 2**62


class FaultCollector(Collector):
    name = "page_faults"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._bpf = context.bpf.load("faults")
        self._control = self._bpf.maps["fault_control"].view()[0]
        self._candidates = self._bpf.maps["fault_candidates"].view()
        self._limited = context.settings.max_overhead is not None
        self._allowance = context.budget.allowance(self.name)
        self._in_fork_storm = context.images.deferred.in_fork_storm
        self._timer = Timer()
        self.watch(self._timer.fd)
        self._running = False
        self._events: FaultEvents | None = None
        self._host = HostFaults()
        self._listening = False
        self._due: int | None = None
        """When to choose threads again, if that is before the next tick."""
        self._earliest, self._cycle_ns = 0, float(_CYCLE_NS)
        self._duty = DutyCycle()
        self._opened_at = self._paid_at = 0
        self._walks = self._walks_ns = self._inherited_paid = self._exits = 0
        self._period = 1.0
        """The faults per stack that the allowance can pay for. Each window varies it at random."""

    def start(self) -> None:
        control, now = self._control, time.monotonic_ns()
        control["since"], control["period"], control["watch_all"] = now, 1, not self._limited
        control["switch_price"] = SWITCH_PERIOD * prices.SWITCH_NS
        control["exit_price"] = EVENTS_PER_THREAD * prices.COPY_NS
        spacing = _DEFERRAL_SPACING_NS if self._limited else _UNLIMITED_DEFERRAL_SPACING_NS
        control["deferral_spacing"] = spacing
        self._allowance.reset(_FIRST_CREDIT_NS)
        self._paid_at = now
        if self._limited:
            self.context.arming.on_suspension(self._paused)
        self._running = True
        control["first_census"] = True
        self._review(now, choose=True)
        control["first_census"], self._earliest = False, 0
        self._listen()

    def poll(self, now: int) -> None:
        if not self._running:
            return
        self._control["brief"] = DEFERRAL_NS if self._in_fork_storm(now) else 0
        if self._listening and not self._control["listening"]:
            self._listening = False
            self._allowance.charge(prices.WAKEUP_NS)
            self._due = self._due or self._earliest or now
        due = self._due is not None and now >= self._due
        if due or self._needs_review(now):
            self._review(now, choose=due)
        self._timer.set(min(filter(None, (self._due, self._window_end)), default=None))

    def tick(self, now: int) -> None:
        if not self._running:
            return
        if self._due is None and now >= self._earliest:
            self._review(now, choose=True)
        self._listen()

    def stop(self) -> None:
        if self._running:
            self._pay(now := time.monotonic_ns())
            self._close(now)
            self._control["last_census"] = True
            self._take_census()
            self._running, self._control["since"] = False, 0
            self._timer.set(None)

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        """While the profiler is suspended, it could not close the events when the fuse blows."""
        if events := self._events:
            events.enable(False)
        yield
        if events:
            events.enable(True)

    @property
    def _window_end(self) -> int | None:
        if self._events and self._host.busy:
            return self._opened_at + round(self._cycle_ns * _BUSY_HOST_SHARE)
        return None

    def _window_is_over(self, now: int) -> bool:
        return self._window_end is not None and now >= self._window_end

    @property
    def _walk_ns(self) -> float:
        return prices.ENTRY_NS + (self._walks_ns / self._walks if self._walks else _USUAL_WALK_NS)

    def _needs_review(self, now: int) -> bool:
        if not (self._events and self._limited):
            return False
        blown = bool(self._control["fuse"] <= 0)
        return blown or self._window_is_over(now) or self._host.is_due(now)

    def _review(self, now: int, choose: bool) -> None:
        began = time.thread_time_ns()
        self._pay(now)
        credit = self._allowance.credit if self._limited else _ENDLESS
        affordable = credit >= (_LEAST_CREDIT_NS / 4 if self._events else _LEAST_CREDIT_NS)
        if choose:
            self._due = None
            tids = self._take_census()
        else:
            tids = self._events.tids if self._events else frozenset()
        # Half at a time, so that a burst of faults leaves something for a longer period.
        self._control["fuse"] = max(credit // 2, min(credit, _LEAST_CREDIT_NS))
        if self._window_is_over(now) or not (affordable and tids):
            self._close(now)
        elif self._outdated(tids, now, choose):
            self._open(tids, now)
        if choose:
            self._cycle_ns = max(_CYCLE_NS, (time.thread_time_ns() - began) / _OWN_SHARE)
            self._earliest = now + round(self._cycle_ns * random.uniform(0.5, 1.5))
        if tids and not self._events:
            self._plan_window(now)

    def _outdated(self, tids: frozenset[int], now: int, chosen: bool) -> bool:
        if (events := self._events) is None:
            return True
        if not self._limited and events.children:
            return False
        if tids != events.tids or events.children == self._in_fork_storm(now):
            return True
        # A period is not kept for long, or it might sample the same points of a loop each time.
        return self._period > 2 * events.period or (chosen and events.period > 1)

    def _plan_window(self, now: int) -> None:
        """If the credit is more than a second away, waits for a tick or the CPU sampler instead."""
        shortfall = _LEAST_CREDIT_NS - self._allowance.credit
        if shortfall < self._allowance.income * SECOND:
            pause = round(self._cycle_ns * random.uniform(0.4, 0.8))
            self._due = max(self._earliest, now + pause)
        else:
            self._listen()

    def _listen(self) -> None:
        if self._limited or self.context.system_wide:
            self._control["listening"] = self._listening = True

    def _take_census(self) -> frozenset[int]:
        """Returns the threads that should have events."""
        self._control["candidates"] = 0
        self._bpf.programs["take_census"].iterate()
        found = self._candidates[: self._control["candidates"]]
        if self._limited and not self._events:
            # Raise the period so that the same number of faults again would not blow the fuse.
            wanted = found["faults"].sum() * self._walk_ns / max(self._allowance.credit, 1)
            self._period = max(self._period, min(wanted, self._walk_ns / prices.COUNT_NS))
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // (8 * EVENTS_PER_THREAD)
        most = min(files, _MOST_THREADS) if self._limited else files
        busiest = np.argsort(-found["faults"].astype(np.int64), kind="stable")[:most]
        return frozenset(found["tid"][busiest].tolist())

    def _open(self, tids: frozenset[int], now: int) -> None:
        control, replaced = self._control, self._events
        period = int(self._period * random.uniform(0.8, 1.2)) | 1
        control["period"], control["weight"] = period, int(period * _SLACK)
        control["fault_price"] = period * prices.COUNT_NS + prices.ENTRY_NS
        if replaced is None:
            self._duty.open(now)
        control["first_weight"] = int(period * _SLACK * self._duty.scale)
        self._events = FaultEvents(self._bpf, tids, period, not self._in_fork_storm(now))
        # The first event on the host takes the kernel milliseconds to open.
        self._paid_at = time.monotonic_ns()
        self._inherited_paid = self._inheriting_threads(self._events)
        if replaced is None:
            control["first_until"] = self._paid_at + self._duty.usual_window_ns * 3
            control["opened_at"] = self._opened_at = self._paid_at
            self._host.start(self._paid_at)
        else:
            replaced.close()
            if replaced.tids != tids:
                self._listen()
        self._allowance.charge(prices.WINDOW_NS * min(self._allowance.load, len(tids)))

    def _close(self, now: int) -> None:
        if self._events:
            self._events.close()
            self._events, self._control["fuse"] = None, 0
            self._duty.close(now, now - self._opened_at)

    def _inheriting_threads(self, events: FaultEvents) -> int:
        """How many new threads have inherited the events. In a system-wide run almost none do."""
        if self.context.system_wide:
            return 0
        images = self.context.images
        return images.new_threads + images.new_processes * events.children

    def _pay(self, now: int) -> None:
        self._allowance.refill()
        self._pay_for_exits()
        if (events := self._events) is None:
            return
        if self._control["fuse"] <= 0:
            self._duty.stalled(now - int(self._control["blown_at"]))
        counts, inherited = events.take_counts(), self._inheriting_threads(events)
        profile = self.context.events.profile_ids[self.name]
        self._walks, timed_ns = charged(self._bpf, profile)
        before, self._walks_ns = self._walks_ns, timed_ns + self._walks * prices.SAMPLE_NS
        standing = (
            counts.faults * prices.COUNT_NS
            + counts.switches * prices.SWITCH_NS
            + (inherited - self._inherited_paid) * EVENTS_PER_THREAD * prices.COPY_NS
        )
        entries = counts.faults / events.period + counts.switches / SWITCH_PERIOD
        self._allowance.charge(standing + entries * prices.ENTRY_NS + self._walks_ns - before)
        if self._limited:
            self._choose_period(counts, standing, now - self._paid_at)
            self._host.discount(counts.faults)
            self._host.review(now)
        self._inherited_paid, self._paid_at = inherited, now

    def _pay_for_exits(self) -> None:
        """The totals need the exit hook, so it is never detached. Its cost leaves no debt."""
        before, self._exits = self._exits, int(self._control["exits"])
        cost = (self._exits - before) * prices.HOOK_NS
        covered = min(cost, max(0, self._allowance.credit))
        self._allowance.charge(covered)
        self.context.budget.charge(self.name, cost - covered)

    def _choose_period(self, counts: Counts, standing_ns: int, elapsed_ns: int) -> None:
        """Walks get half of the income; in windows, as much as having the events open costs."""
        if elapsed_ns > 0:
            # Savings count, or a thread with fewer faults in a window than a period would get none.
            income = self._allowance.income + max(0, self._allowance.credit) / SECOND
            if self._host.busy:
                income /= _BUSY_HOST_SHARE
            for_walks = max(income * elapsed_ns / 2, standing_ns, 1)
            wanted = counts.faults * self._walk_ns / for_walks
            # It rises at once and falls slowly, for programs that fault in bursts.
            faded = self._period * 0.5 ** (elapsed_ns / SECOND)
            self._period = min(max(wanted, faded, 1), _LONGEST_PERIOD)
