"""Pays for following the targets through forks, execs and mappings, and keeps that cheap.

The sideband's events stay on the targets' threads while the budget pays for them. After that
no record wakes us. So BPF wakes us at a target's fork or exec, and we poll, at growing
intervals, for the mappings that follow.
"""

import time

from ebpfprof.capture.budget import FORKS, TRACKING
from ebpfprof.capture.collectors.forks import ProbedForks
from ebpfprof.capture.context import Context
from ebpfprof.capture.kernel import prices
from ebpfprof.capture.process import procfs
from ebpfprof.common.units import MILLISECOND, SECOND

_FIRST_CREDIT_NS = MILLISECOND
"""A program maps its libraries before it has earned anything."""
_MANY_HOST_SWITCHES = 50_000
"""A second. While any thread has events, each switch on the host takes about 100 ns longer."""
_CAPACITY_NS = 2 * MILLISECOND
_SOONEST_POLL_NS = 2 * MILLISECOND
_LATEST_POLL_NS = 250 * MILLISECOND
_LATEST_UNLIMITED_POLL_NS = 10 * MILLISECOND
_WAKEUP_PAUSE_NS = 10 * MILLISECOND


class SidebandPacer:
    def __init__(self, context: Context, in_cgroup: bool) -> None:
        self._budget, self._unwinder = context.budget, context.unwinder
        self._sideband, self._images = context.processes.sideband, context.images
        self._allowance = context.budget.allowance(TRACKING.name)
        self._allowance.reset(_FIRST_CREDIT_NS, _CAPACITY_NS)
        self._doorbell = context.bpf.core.maps["doorbell"].view()
        self._system_wide = context.system_wide
        self._in_cgroup, self._probed_forks = in_cgroup, ProbedForks(context)
        self._armed, self._rang_at = False, 0
        self._started = False
        self._paid_walks_ns = self._paid_records_ns = 0
        self._host = time.monotonic_ns(), procfs.host_switches()
        self._limited = context.settings.max_overhead is not None

    def start(self) -> None:
        """The budget counts the targets' CPU time from now on, so their costs count too."""
        self._started = True

    def request_wakeup(self, now: int) -> None:
        """Call it before the records are read, so that none comes unnoticed in between."""
        if self._armed and not self._doorbell[0]:
            self._armed, self._rang_at = False, now
            self._budget.charge(TRACKING.name, prices.WAKEUP_NS)
        due = not self._armed and now - self._rang_at > _WAKEUP_PAUSE_NS
        if due and self._must_poll and not self._images.deferred.in_fork_storm(now):
            self._doorbell[0] = self._armed = True

    def pay(self) -> None:
        """Call it after the records have been read."""
        walks_ns, records_ns = self._unwinder.deferred_walks * prices.WAKEUP_NS, self._records_ns
        if self._started:
            self._budget.charge(TRACKING.name, walks_ns - self._paid_walks_ns)
            # Nothing can lower this cost, so it must not come before the CPU samples.
            self._budget.charge(FORKS.name, records_ns - self._paid_records_ns)
        self._paid_walks_ns, self._paid_records_ns = walks_ns, records_ns
        self._probed_forks.note_probed()
        self._allowance.refill()
        self._allowance.charge(self._sideband.take_cost_ns())
        if self._limited and self._allowance.credit < 0:
            self._sideband.follow_all()

    def tick(self) -> None:
        self._sideband.count_switches()
        self._probed_forks.pay()
        if self._limited and not self._sideband.host_wide:
            before, self._host = self._host, (time.monotonic_ns(), procfs.host_switches())
            elapsed, switches = (now - then for now, then in zip(self._host, before, strict=True))
            if switches * SECOND > _MANY_HOST_SWITCHES * elapsed:
                self._sideband.follow_all()

    def next_poll(self, now: int) -> int | None:
        """When to read the records if nothing wakes us."""
        due = self._images.deferred.next_due()
        if not self._must_poll:
            return due
        latest = _LATEST_POLL_NS if self._limited else _LATEST_UNLIMITED_POLL_NS
        storm = self._images.deferred.in_fork_storm(now)
        calm = latest if storm else (now - self._images.last_activity) // 2
        poll = now + min(max(calm, _SOONEST_POLL_NS), latest)
        return min(poll, due or poll)

    @property
    def _records_ns(self) -> int:
        """The cost so far of reports and hooks. A report does not tell which cgroup it is from."""
        images = self._images
        cost = images.reports * prices.REPORT_NS + images.new_processes * prices.HOOK_NS
        return 0 if self._in_cgroup else cost

    @property
    def _must_poll(self) -> bool:
        """In a system-wide run, a process matters only once it is sampled."""
        return self._sideband.host_wide and not self._system_wide
