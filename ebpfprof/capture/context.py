"""Builds the parts of a run that collectors and runtimes share."""

import copy
from collections.abc import Callable
from typing import Self

from ebpfprof.capture.budget import Budget
from ebpfprof.capture.kernel.bpf import Bpf
from ebpfprof.capture.probes.arming import Arming
from ebpfprof.capture.probes.moved_code import MovedCodeGuard
from ebpfprof.capture.process.images import Image
from ebpfprof.capture.process.snapshot_feed import SnapshotFeed
from ebpfprof.capture.process.tracker import ProcessTracker
from ebpfprof.capture.runtimes.detection import Runtimes
from ebpfprof.capture.settings import Settings
from ebpfprof.capture.sink import RecordSink
from ebpfprof.capture.stacks.events import EventQueue
from ebpfprof.capture.stacks.frames import StackTable
from ebpfprof.capture.stacks.layouts import Layouts
from ebpfprof.capture.stacks.modules import Modules
from ebpfprof.capture.stacks.tables import Tables
from ebpfprof.capture.stacks.unwinder import Unwinder
from ebpfprof.worker.client import Worker

_LEAKS_IDLE_SHARE = 0.01
"""Of a core. A slow leak in a nearly idle process could not be found on a share of its CPU time."""


class Context:
    def __init__(
        self,
        settings: Settings,
        bpf: Bpf,
        sink: RecordSink,
        worker: Worker,
        system_wide: bool = False,
    ) -> None:
        core = bpf.core
        self.settings, self.system_wide = settings, system_wide
        self.bpf, self.sink, self.worker = bpf, sink, worker
        self.budget = Budget(settings.max_overhead, _LEAKS_IDLE_SHARE if settings.leak_hunt else 0)
        self.wants: Callable[[str, Image], bool] = lambda collector, image: True
        """Whether a collector is switched on for a target. `image_changed` follows a change."""
        self.may_read: Callable[[Image], bool] = lambda image: True
        """Whether a process's heaps may be read now."""

        budgeted = settings.max_overhead is not None
        self.processes = ProcessTracker(core, sink, system_wide, budgeted)
        self.images, self.binaries = self.processes.images, self.processes.binaries

        self.tables = Tables(core, worker)
        self.layouts = Layouts(core)
        self.modules = Modules(sink, self.binaries, worker, bpf)
        self.stacks = StackTable(core.types, sink, self.modules)
        self.events = EventQueue(core, sink, self.images)
        self.unwinder = Unwinder(self)

        self.runtimes = Runtimes(self)
        self.moved_code = MovedCodeGuard(self.images, worker)
        self.arming = Arming(bpf)
        self.snapshots = SnapshotFeed()

    def switchable(self, settings: Settings, wants: Callable[[str, Image], bool]) -> Self:
        """The same parts, for collectors that are switched on and off for each process."""
        other = copy.copy(self)
        other.settings, other.wants = settings, wants
        return other

    def close(self) -> None:
        try:
            self.arming.close()
        finally:
            self.processes.detach()
