"""Divides the allowance between timing waits and taking their stacks."""

import time

import numpy as np

from ebpfprof.capture.collectors.off_cpu.scheduler import Scheduler
from ebpfprof.capture.context import Context
from ebpfprof.capture.kernel.costs import charged
from ebpfprof.common.units import MILLISECOND

_SWITCH_NS = 1500
"""The cost of timing one wait without a stack, as measured in a slow virtual machine."""
_FOR_WALKS = 0.4
_LOAN_NS = 2 * MILLISECOND
"""Initial credit. Threads that only wait earn no budget, yet their waits must be timed."""


class WaitPacing:
    def __init__(self, context: Context, name: str, scheduler: Scheduler) -> None:
        self._context, self._scheduler = context, scheduler
        self._allowance = context.budget.allowance(name)
        self._allowance.reset(_LOAN_NS)
        self.reviewed_at = time.monotonic_ns()
        self._switches, self._walk_ns = scheduler.switches(), self._walked()
        share = self._allowance.share
        scheduler.allow_walks(1 if share is None else _FOR_WALKS * share)

    def review(self, now: int) -> bool:
        """Whether the tracepoints can be afforded for a while."""
        allowance, scheduler = self._allowance, self._scheduler
        length, self.reviewed_at = max(1, now - self.reviewed_at), now
        switches, walk_ns = scheduler.switches(), self._walked()
        new = switches - self._switches
        timing, walking = int(new.sum()) * _SWITCH_NS, walk_ns - self._walk_ns
        self._switches, self._walk_ns = switches, walk_ns
        allowance.charge(timing + walking)
        allowance.refill()
        if allowance.share is None:
            return True
        if scheduler.live:
            busy_cpus = max(1, int(np.count_nonzero(new > new.max() / 4)))
            for_walks = max(_FOR_WALKS * allowance.income, allowance.income - timing / length)
            scheduler.allow_walks(for_walks / busy_cpus)
        # Walks slow down by themselves, so a pause is for when timing alone is too costly.
        cheap = timing < (1 - _FOR_WALKS) * allowance.income * length
        return allowance.credit >= 0 or (scheduler.live and cheap)

    def _walked(self) -> int:
        context = self._context
        return charged(context.bpf.core, context.events.profile_ids["offcpu"])[1]
