"""What timing the waits has taken from the watched processes, against what it may take."""

import time
from collections.abc import Iterable

import numpy as np

from ebpfprof.collectors.collector import Context
from ebpfprof.collectors.off_cpu.scheduler import Scheduler
from ebpfprof.probes.meter import IDLE_SHARE
from ebpfprof.process import procfs

_SWITCH_NS = 1500
"""What one wait without a stack took from a loop of switches in a slow virtual machine."""
_SAVED_NS = 10**9
"""This much time's allowance can be spent at once."""
_FOR_WALKS = 0.4
_AIM = 0.9
_MEMORY = 0.85


class Allowance:
    def __init__(self, context: Context, name: str, scheduler: Scheduler) -> None:
        self._context, self._name, self._scheduler = context, name, scheduler
        self.reviewed_at = time.monotonic_ns()
        self._switches, self._walk_ns = scheduler.switches(), self._walked()
        self._cpu: dict[int, float] = {}
        self._cost = self._basis = 0.0
        self._credit = self._share() * IDLE_SHARE * _SAVED_NS
        scheduler.allow_walks(_FOR_WALKS * self._share() * IDLE_SHARE)

    def review(self, pids: Iterable[int], now: int) -> bool:
        """Whether the tracepoints can be afforded for a while."""
        length, self.reviewed_at = now - self.reviewed_at, now
        before, self._cpu = self._cpu, {pid: procfs.cpu_seconds(pid) for pid in pids}
        ran = sum(max(0.0, cpu - before.get(pid, cpu)) for pid, cpu in self._cpu.items())
        basis = max(ran * 1e9, IDLE_SHARE * length)
        switches, walk_ns = self._scheduler.switches(), self._walked()
        new = switches - self._switches
        timing, walking = int(new.sum()) * _SWITCH_NS, walk_ns - self._walk_ns
        self._switches, self._walk_ns = switches, walk_ns
        self._cost = _MEMORY * self._cost + timing + walking
        self._basis = _MEMORY * self._basis + basis
        self._context.budget.spent[self._name] = min(1.0, self._cost / self._basis)

        allowed = self._share() * basis
        if self._scheduler.live:
            busy_cpus = max(1, int(np.count_nonzero(new > new.max() / 4)))
            for_walks = max(_FOR_WALKS * allowed, _AIM * allowed - timing)
            self._scheduler.allow_walks(for_walks / length / busy_cpus)
        if self._context.settings.max_overhead is None:
            return True
        self._credit = min(self._credit + allowed - timing - walking, allowed * _SAVED_NS / length)
        # Walks slow down by themselves, so a pause is for when timing alone is too dear.
        return self._credit >= 0 or (self._scheduler.live and timing < (1 - _FOR_WALKS) * allowed)

    def _share(self) -> float:
        limit, left = self._context.settings.max_overhead, self._context.budget.left_for(self._name)
        return 1.0 if limit is None or left is None else _AIM * max(left, limit / 10)

    def _walked(self) -> int:
        return self._context.budget.charged(self._context.unwinder.events.profile_ids["offcpu"])[1]
