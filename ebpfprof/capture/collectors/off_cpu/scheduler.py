"""The programs on the scheduler's tracepoints, and the sweep over sleeping threads."""

import os

import numpy as np

from ebpfprof.capture.collectors.records import RingReader
from ebpfprof.capture.kernel.bpf import Bpf
from ebpfprof.capture.kernel.btf import types_of
from ebpfprof.common.arrays import I64

_WALKING_NS = 50 * 10**6
"""What one sweep may spend on stacks. The main loop waits meanwhile."""
_LAST_WALKING_NS = 2 * 10**9
_WHOLE_CPU = 65536

Watch = types_of("scheduler").enum_class("watch", "WATCH_")
WaitKind = types_of("scheduler").enum_class("wait_kind", "WAIT_")


class Scheduler:
    def __init__(self, bpf: Bpf, watch_of_all: int, *, any_number: bool) -> None:
        settings = {"watch_of_all": watch_of_all}
        self._bpf = bpf.load("scheduler", settings)
        self._sweep = bpf.load("sweep", settings, sharing=self._bpf).programs["sweep_threads"]
        self.watched = self._bpf.maps["watched"]
        self.most_threads = self._bpf.maps["waiters"].entries
        self._control = self._bpf.maps["wait_control"].view()[0]
        self._control["any_number"] = any_number
        self.ring = RingReader(self._bpf, "waits", "wait")
        self._links: dict[str, int] = {}

    @property
    def live(self) -> bool:
        return "switch_threads" in self._links

    @property
    def paused(self) -> bool:
        return bool(self._links) and not self.live

    @property
    def crowded(self) -> bool:
        return bool(self._control["crowded"])

    def switches(self) -> I64:
        """The context switches of watched threads so far, for each CPU."""
        counts: I64 = self._bpf.maps["switching_cpus"].get(0)["switches"].astype(np.int64)
        return counts

    def allow_walks(self, share_of_a_cpu: float) -> None:
        self._control["share"] = max(1, round(min(share_of_a_cpu, 1) * _WHOLE_CPU))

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
