"""What the gc and managed collectors share: each build's plan, and each process's account."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ebpfprof.capture.collectors.gc.account import Account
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
_observatories: "weakref.WeakKeyDictionary[Runtimes, GcTracker]" = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Watch:
    """One build's collector. In the end it has a plan or a problem."""

    observer: Observer
    number: int
    search: SiteSearch | None = None
    found: Sites | None = None
    plan: Plan | None = None
    problem: str | None = None

    @property
    def binary(self) -> Binary:
        return self.observer.build.binary

    def refuse(self, reason: str) -> None:
        title, self.found = self.observer.build.title, self.found or Sites()
        self.problem = (
            f"Garbage collection in {title} ({self.binary.name}) is not observed, because "
            f"{reason}: {self.observer.remedy}."
        )


class GcTracker:
    @classmethod
    def of(cls, context: Context) -> "GcTracker":
        if context.runtimes not in _observatories:
            _observatories[context.runtimes] = cls(context)
        return _observatories[context.runtimes]

    def __init__(self, context: Context) -> None:
        self._context = context
        self._watches: dict[Build, Watch] = {}
        self._accounts: dict[Instance, Account] = {}
        self._ticked: set[str] = set()
        self.by_number: dict[int, Watch] = {}
        self.stopped: set[str] = set()
        context.runtimes.on_build.append(self._watch)

    def search(self, binaries: list[Binary]) -> dict[Binary, Sites] | None:
        if not self._context.runtimes.knows(binaries):
            return None
        watches = self.watches(binaries)
        for watch in watches:
            self._plan(watch)
        found = {watch.binary: watch.found for watch in watches if watch.found is not None}
        return None if any(watch.found is None for watch in watches) else found

    def watches(self, binaries: Iterable[Binary]) -> list[Watch]:
        """Of two copies of a runtime in a process, the one that the loader finds first."""
        first: dict[int, Watch] = {}
        for binary in binaries if self._watches else ():
            for watch in self._watches.values():
                if watch.binary is binary:
                    first.setdefault(watch.number, watch)
        return list(first.values())

    def accounts(self, image: Image) -> list[Account]:
        instances = self._context.runtimes.of(image)
        for instance in instances:
            watch = self._watches.get(instance.build)
            if watch and watch.problem:
                instance.set_problem("gc", watch.problem)
            elif watch and watch.plan and instance not in self._accounts:
                account = Account(self._context, instance, watch.observer, watch.plan)
                self._accounts[instance] = account
        return [self._accounts[instance] for instance in instances if instance in self._accounts]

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
                for account in self.accounts(image):
                    number = self._watches[account.instance.build].number
                    account.add(rest[within & (rest["runtime"] == number)], hot)
                rest = rest[~within]

    def tick(self, collector: str, now: int) -> None:
        """Settles the accounts once both collectors have handed in their events."""
        if collector in self._ticked:  # The other one has failed.
            self._ticked.update(_COLLECTORS)
        self._ticked.add(collector)
        if self._ticked == _COLLECTORS:
            self._ticked.clear()
            if self._watches:
                self._settle(now)

    def _settle(self, now: int) -> None:
        known = set(self._context.images)
        for image in self._context.runtimes.images:
            self.accounts(image)
        for instance, account in list(self._accounts.items()):
            end = instance.image.end
            over = end is not None and now > end + _LATE_EVENTS_NS
            if instance.image in known:
                account.settle(now, over or self.stopped == _COLLECTORS)
            else:
                del self._accounts[instance]
        used = {instance.build for instance in self._accounts}
        self._watches = {
            build: watch
            for build, watch in self._watches.items()
            if build.binary.fd is not None or build in used
        }

    def _watch(self, build: Build) -> None:
        if part := build.runtime.part("gc"):
            observer = part.OBSERVER(build, self._context)
            number = list(all_runtimes()).index(build.runtime.name)
            self._watches[build] = self.by_number[number] = Watch(observer, number)
            self._plan(self._watches[build])

    def _plan(self, watch: Watch) -> None:
        if watch.found is not None:
            return
        try:
            if watch.search is None:
                watch.search = SiteSearch(
                    watch.observer.search(), self._context.worker, lambda: None
                )
            if (results := watch.search.results([watch.binary])) is None:
                return
            watch.found = results.get(watch.binary, Sites())
            if watch.search.failures:
                raise NotObserved(f"it could not be searched ({watch.search.failures[0][1]})")
            watch.plan = watch.observer.plan(Locator(watch.found))
        except NotObserved as reason:
            watch.refuse(str(reason))
