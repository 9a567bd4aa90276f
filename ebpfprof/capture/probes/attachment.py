"""The breakpoints that one collector has in one process."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import NamedTuple

from ebpfprof.capture.probes.arming import Arming
from ebpfprof.capture.probes.backends import Backend, Group
from ebpfprof.capture.probes.probe import Probe
from ebpfprof.capture.probes.programs import ProbePrograms

Batch = tuple[Probe, ...]


def into_batches(probes: Iterable[Probe]) -> list[Batch]:
    """Splits them into the batches that one link can carry."""
    kinds: defaultdict[object, list[Probe]] = defaultdict(list)
    for probe in probes:
        kinds[probe.binary, probe.program, probe.returning, probe.stay].append(probe)
    return [tuple(batch) for batch in kinds.values()]


class _Attached(NamedTuple):
    group: Group
    fds: list[int]
    by_link: bool


class Attachment:
    def __init__(
        self, arming: Arming, programs: ProbePrograms, pid: int, on_settled: Callable[[], None]
    ) -> None:
        """`on_settled` is called on any thread."""
        self._arming, self._programs, self._pid = arming, programs, pid
        self._on_settled = on_settled
        self._attached: dict[Batch, list[_Attached]] = {}
        self._closing: list[Future[int]] = []
        self._work_ns = self._changes = self._forks = self._evict_at = 0
        self.anchors: set[int] = set()
        """Threads whose exit would end some of the breakpoints. A link's then go as soon as any
        other at the same places is closed."""

    @property
    def present(self) -> list[Batch]:
        return list(self._attached)

    @property
    def settled(self) -> bool:
        """What was removed is gone, so adding it again will not make it fire twice."""
        for future in [future for future in self._closing if future.done()]:
            self._closing.remove(future)
            self._account(future.result())
        return not self._closing

    def take_work_ns(self) -> int:
        """The CPU time of adding and removing since the last call."""
        work, self._work_ns = self._work_ns, 0
        return work

    def take_changes(self) -> int:
        """The breakpoints that were set or removed since the last call."""
        changes, self._changes = self._changes, 0
        return changes

    def prepare(self, wanted: Iterable[Batch], backend: Backend) -> dict[Batch, list[Group]]:
        """Does the slow work for those that are missing, so that no breakpoint waits for it."""
        found = {b: self._programs.groups(b, backend) for b in wanted if b not in self._attached}
        if sweeper := self._arming.sweeper:
            for group in itertools.chain(*found.values()):
                sweeper.cover(group)
        return found

    def add(self, prepared: dict[Batch, list[Group]], backend: Backend, tid: int) -> None:
        start, by_link = time.thread_time_ns(), bool(backend.attach_type)
        for batch, groups in prepared.items():
            attached = self._attached[batch] = []
            for group in groups:
                attached.append(_Attached(group, backend.attach(group, tid), by_link))
                self._changes += len(group.breakpoints)
                self.anchors.add(tid)
                if not by_link:
                    self._arming.in_use.add((group, self._pid))
                    self._programs.mark(group, self._pid, armed=True)
        self._account(time.thread_time_ns() - start)

    def remove(self, unwanted: Iterable[Batch]) -> None:
        gone = [each for batch in list(unwanted) for each in self._attached.pop(batch, ())]
        # A link waits for a grace period once its breakpoints are gone. An event does not.
        batches = [each.fds for each in gone if each.by_link]
        batches.append([fd for each in gone if not each.by_link for fd in each.fds])
        closing = [self._arming.close_later(*fds) for fds in batches if fds]
        self._closing += closing
        for future in closing:
            future.add_done_callback(self._closed)
        for each in gone:
            self._changes += len(each.group.breakpoints)
            if not each.by_link:
                self._arming.in_use.discard((each.group, self._pid))
                self._programs.mark(each.group, self._pid, armed=False)
        if not self._attached:
            self.anchors.clear()

    def evict_from_forks(self, spacing_ns: int = 0) -> int | None:
        """Takes the breakpoints of links out of the children that have inherited them.

        Call it whenever the task wakes. Returns the time at which it has more to do.
        """
        arming, pid = self._arming, self._pid
        links = [each for attached in self._attached.values() for each in attached if each.by_link]
        if not (links and arming.multi):
            return None
        forked = arming.forks[pid] != self._forks
        if forked and time.monotonic_ns() < self._evict_at:
            return self._evict_at
        arming.guard.watch_next_fork(pid)
        if forked:
            self._forks, start = arming.forks[pid], time.thread_time_ns()
            for each in links:
                arming.close_later(arming.multi.evict_from_forks(each.group, pid))
            self._account(2 * (time.thread_time_ns() - start))  # Closing takes as long.
            turn = arming.reserve(self.take_work_ns())
            self._evict_at = max(turn, time.monotonic_ns() + spacing_ns)
        return None

    def _closed(self, _: Future[int]) -> None:
        if all(future.done() for future in list(self._closing)):
            self._on_settled()

    def _account(self, nanoseconds: int) -> None:
        self._work_ns += nanoseconds
        self._arming.spent_ns += nanoseconds
