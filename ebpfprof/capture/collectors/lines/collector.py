"""Chooses the holders to watch, takes their inquiries to the snapshots, and records the lines."""

import time

from ebpfprof.capture.collectors.collector import Collector
from ebpfprof.capture.collectors.lines.scheduler import Scheduler
from ebpfprof.capture.collectors.lines.suspects import Suspects
from ebpfprof.capture.context import Context
from ebpfprof.capture.process.images import Image
from ebpfprof.capture.process.snapshot_feed import SnapshotWatcher
from ebpfprof.common.watchpoints import Inquiry
from ebpfprof.recording.memory_facts import HolderSite, HolderSites
from ebpfprof.worker.jobs.snapshot import Placed, Taken


class LineCollector(Collector, SnapshotWatcher):
    name = "lines"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._suspects: dict[Image, Suspects] = {}
        self._scheduler: Scheduler | None = None
        self._stopped = False
        context.snapshots.watchers.append(self)

    def inquiries(self, image: Image) -> list[Inquiry]:
        suspects = self._suspects.get(image)
        return suspects.inquiries(time.monotonic_ns()) if suspects else []

    def taken(
        self, image: Image, taken: Taken, placed: list[Placed | None], rising: list[int]
    ) -> None:
        runtimes = (instance.build.runtime for instance in self.context.runtimes.of(image))
        if not self._stopped and any(runtime.has_part("watch") for runtime in runtimes):
            suspects = self._suspects.setdefault(image, Suspects())
            suspects.update(taken, rising)
            if self._scheduler:
                self._record(image, suspects)

    def poll(self, now: int) -> None:
        wanting = [
            (image, suspect)
            for image, suspects in self._suspects.items()
            for suspect in suspects
            if image.end is None and suspect.wants_window(now)
        ]
        if wanting and not self._scheduler:
            self._scheduler = Scheduler(self.context, self.name, self.watch)
        if self._scheduler:
            self._scheduler.poll(now, wanting)

    def tick(self, now: int) -> None:
        self._suspects = {i: own for i, own in self._suspects.items() if i.end is None}

    def stop(self) -> None:
        self._stopped = True
        self._suspects.clear()
        if self._scheduler:
            self._scheduler.close_all()

    def _record(self, image: Image, suspects: Suspects) -> None:
        numbers: dict[int, int] = {}
        sites = [
            HolderSite(numbers.setdefault(stack, len(numbers)), each.path, each.type, n, n, stored)
            for each in suspects
            for stored, stacks in ((False, each.proven_births), (True, each.proven_stores))
            for stack, n in stacks.items()
        ]
        process = self.context.sink.process_id(image)
        self.context.stacks.flush()
        fact = HolderSites(process, sites)
        self.context.sink.emit(fact.record(process, self.name, stack_keys=list(numbers)))
