"""What the gc and managed collectors share: each build's plan, and each process's recorder."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ebpfprof.capture.collectors.gc.recorder import GcRecorder
from ebpfprof.capture.context import Context
from ebpfprof.capture.probes.search import SiteSearch
from ebpfprof.capture.process.binaries import Binary
from ebpfprof.capture.process.images import Image
from ebpfprof.capture.runtimes.detection import Runtimes
from ebpfprof.capture.runtimes.driver import Build, Instance
from ebpfprof.capture.runtimes.gc.observer import Locator, NotObserved, Observer, Plan
from ebpfprof.common.arrays import Rows
from ebpfprof.common.runtimes import all_runtimes
from ebpfprof.worker.jobs.sites import Sites

_COLLECTORS = {"gc", "managed"}
_LATE_EVENTS_NS = 10**9
_trackers: "weakref.WeakKeyDictionary[Runtimes, GcTracker]" = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class ObservedBuild:
    """One build of a runtime. Once its binary has been searched, it has a plan or a problem."""

    observer: Observer
    number: int
    search: SiteSearch
    found: Sites | None = None
    plan: Plan | None = None
    problem: str | None = None

    @property
    def binary(self) -> Binary:
        return self.observer.build.binary

    def make_plan(self) -> None:
        """Does nothing until the search has finished."""
        if self.found is not None or (results := self.search.results([self.binary])) is None:
            return
        self.found = results.get(self.binary, Sites())
        try:
            if self.search.failures:
                raise NotObserved(f"it could not be searched ({self.search.failures[0][1]})")
            self.plan = self.observer.plan(Locator(self.found))
        except NotObserved as reason:
            self.problem = (
                f"Garbage collection in {self.observer.build.title} ({self.binary.name}) is not "
                f"observed, because {reason}: {self.observer.remedy}."
            )


class GcTracker:
    @classmethod
    def of(cls, context: Context) -> "GcTracker":
        if context.runtimes not in _trackers:
            _trackers[context.runtimes] = cls(context)
        return _trackers[context.runtimes]

    def __init__(self, context: Context) -> None:
        self._context = context
        self._builds: dict[Build, ObservedBuild] = {}
        self._recorders: dict[Instance, GcRecorder] = {}
        self._ticked: set[str] = set()
        self.by_number: dict[int, ObservedBuild] = {}
        self.stopped: set[str] = set()
        context.runtimes.on_build.append(self._add_build)

    def search(self, binaries: list[Binary]) -> dict[Binary, Sites] | None:
        if not self._context.runtimes.knows(binaries):
            return None
        builds = self.builds(binaries)
        for observed in builds:
            observed.make_plan()
        found = {each.binary: each.found for each in builds if each.found is not None}
        return None if any(observed.found is None for observed in builds) else found

    def builds(self, binaries: Iterable[Binary]) -> list[ObservedBuild]:
        """If a process has two copies of a runtime, only the one that the loader finds first."""
        first: dict[int, ObservedBuild] = {}
        for binary in binaries if self._builds else ():
            for observed in self._builds.values():
                if observed.binary is binary:
                    first.setdefault(observed.number, observed)
        return list(first.values())

    def recorders(self, image: Image) -> list[GcRecorder]:
        instances = self._context.runtimes.of(image)
        for instance in instances:
            observed = self._builds.get(instance.build)
            if observed and observed.problem:
                instance.set_problem("gc", observed.problem)
            elif observed and observed.plan and instance not in self._recorders:
                recorder = GcRecorder(self._context, instance, observed.observer, observed.plan)
                self._recorders[instance] = recorder
        return [self._recorders[instance] for instance in instances if instance in self._recorders]

    def add(self, rows: Rows, hot: bool, now: int) -> None:
        rows = rows[np.lexsort((rows["time"], rows["pid"]))]
        pids, firsts = np.unique(rows["pid"], return_index=True)
        for pid, own in zip(pids.tolist(), np.split(rows, firsts[1:]), strict=True):
            rest = own
            # One round for each program that the process ran, the latest first.
            while len(rest):
                last = int(rest["time"][-1])
                image = self._context.images.at(pid, last, now)
                within = rest["time"] >= (image.start if image.start <= last else 0)
                for recorder in self.recorders(image):
                    number = self._builds[recorder.instance.build].number
                    recorder.add(rest[within & (rest["runtime"] == number)], hot)
                rest = rest[~within]

    def tick(self, collector: str, now: int) -> None:
        """Settles the recorders once both collectors have handed in their events."""
        if collector in self._ticked:  # The other one has failed.
            self._ticked.update(_COLLECTORS)
        self._ticked.add(collector)
        if self._ticked == _COLLECTORS:
            self._ticked.clear()
            if self._builds:
                self._settle(now)

    def _settle(self, now: int) -> None:
        known = set(self._context.images)
        for image in self._context.runtimes.images:
            self.recorders(image)
        for instance, recorder in list(self._recorders.items()):
            end = instance.image.end
            over = end is not None and now > end + _LATE_EVENTS_NS
            if instance.image in known:
                recorder.settle(now, over or self.stopped == _COLLECTORS)
            else:
                del self._recorders[instance]
        used = {instance.build for instance in self._recorders}
        self._builds = {
            build: observed
            for build, observed in self._builds.items()
            if build.binary.fd is not None or build in used
        }

    def _add_build(self, build: Build) -> None:
        if part := build.runtime.part("gc"):
            observer = part.OBSERVER(build, self._context)
            number = list(all_runtimes()).index(build.runtime.name)
            search = SiteSearch(observer.search(), self._context.worker, lambda: None)
            self._builds[build] = self.by_number[number] = ObservedBuild(observer, number, search)
            self._builds[build].make_plan()
