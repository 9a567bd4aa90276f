"""The programs on the scheduler's tracepoints, the sweep over sleeping threads, and their cost."""

import os
import time

import numpy as np

from ebpfprof.capture.collectors.records import RingReader
from ebpfprof.capture.context import Context
from ebpfprof.capture.kernel.btf import types_of
from ebpfprof.capture.kernel.costs import charged
from ebpfprof.common.arrays import I64
from ebpfprof.common.units import MILLISECOND

_WALKING_NS = 50 * 10**6
"""What one sweep may spend on stacks. The main loop waits meanwhile."""
_LAST_WALKING_NS = 2 * 10**9
_WHOLE_CPU = 65536
_SWITCH_NS = 1500
"""The cost of timing one wait without a stack, as measured in a slow virtual machine."""
_FOR_WALKS = 0.4
_LOAN_NS = 2 * MILLISECOND
"""Initial credit. Threads that only wait earn no budget, yet their waits must be timed."""

Watch = types_of("scheduler").enum_class("watch", "WATCH_")
WaitKind = types_of("scheduler").enum_class("wait_kind", "WAIT_")


class Scheduler:
    def __init__(self, context: Context, collector: str, watch_of_all: int) -> None:
        bpf, settings = context.bpf, {"watch_of_all": watch_of_all}
        self._bpf = bpf.load("scheduler", settings)
        self._sweep = bpf.load("sweep", settings, sharing=self._bpf).programs["sweep_threads"]
        self.watched = self._bpf.maps["watched"]
        self.most_threads = self._bpf.maps["waiters"].entries
        self._control = self._bpf.maps["wait_control"].view()[0]
        self._control["any_number"] = not context.settings.max_overhead
        self.ring = RingReader(self._bpf, "waits", "wait")
        self._links: dict[str, int] = {}
        self._context, self._allowance = context, context.budget.allowance(collector)
        self._allowance.reset(_LOAN_NS)
        self._switches, self._walk_ns = self._costs()
        self.reviewed_at = time.monotonic_ns()
        share = self._allowance.share
        self._allow_walks(1 if share is None else _FOR_WALKS * share)

    @property
    def live(self) -> bool:
        return "switch_threads" in self._links

    @property
    def paused(self) -> bool:
        return bool(self._links) and not self.live

    @property
    def crowded(self) -> bool:
        return bool(self._control["crowded"])

    def review(self, now: int) -> bool:
        """Divides the allowance between timing and stacks. Returns whether timing is affordable."""
        allowance, (switches, walk_ns) = self._allowance, self._costs()
        length, self.reviewed_at = max(1, now - self.reviewed_at), now
        new = switches - self._switches
        timing, walking = int(new.sum()) * _SWITCH_NS, walk_ns - self._walk_ns
        self._switches, self._walk_ns = switches, walk_ns
        allowance.charge(timing + walking)
        allowance.refill()
        if allowance.share is None:
            return True
        if self.live:
            busy_cpus = max(1, int(np.count_nonzero(new > new.max() / 4)))
            for_walks = max(_FOR_WALKS * allowance.income, allowance.income - timing / length)
            self._allow_walks(for_walks / busy_cpus)
        # Walks slow down by themselves, so a pause is for when timing alone is too costly.
        cheap = timing < (1 - _FOR_WALKS) * allowance.income * length
        return allowance.credit >= 0 or (self.live and cheap)

    def attach(self) -> None:
        """After a pause, sweep first."""
        self._control["paused"] = False
        for name in ("settle_waits", "wake_thread", "switch_threads"):
            if name not in self._links:
                self._links[name] = self._bpf.programs[name].attach_to_tracepoint()

    def pause(self) -> None:
        """From now on the kernel's own counters give each thread's totals."""
        self.detach("switch_threads", "wake_thread")
        self.sweep(thorough=True)
        self._control["paused"] = True

    def sweep(self, *, thorough: bool = False, last: bool = False) -> None:
        self._control["thorough"] = thorough or last
        self._control["walk_time"] = _LAST_WALKING_NS if last else _WALKING_NS
        self._control["sweeps"] += np.uint64(1)
        self.ring.read()
        self._sweep.iterate()

    def detach(self, *programs: str) -> None:
        """These programs, or else all."""
        for name in programs or list(self._links):
            os.close(self._links.pop(name))

    def _costs(self) -> tuple[I64, int]:
        """So far: the context switches of watched threads on each CPU, and the time of walks."""
        switches = self._bpf.maps["switching_cpus"].get(0)["switches"].astype(np.int64)
        profile = self._context.events.profile_ids["offcpu"]
        return switches, charged(self._context.bpf.core, profile)[1]

    def _allow_walks(self, share_of_a_cpu: float) -> None:
        self._control["share"] = max(1, round(min(share_of_a_cpu, 1) * _WHOLE_CPU))
