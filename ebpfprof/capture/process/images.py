"""The profiled processes through time. Samples arrive late, so a little of the past is kept."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ebpfprof.capture.kernel.sideband import Exited, Forked, Lost, Mapped, Named, Sideband, is_exec
from ebpfprof.capture.process import procfs
from ebpfprof.capture.process.binaries import Binaries, Binary
from ebpfprof.capture.process.code_copies import identify
from ebpfprof.capture.process.deferred import Backlog, DeferredProcesses, ProcessRecord
from ebpfprof.capture.process.space import AddressSpace
from ebpfprof.common.units import SECOND

_REMEMBER_NS = 3 * SECOND
_SETTLE_NS = 5 * SECOND
_REREAD_NS = SECOND


@dataclass(eq=False)
class Image:
    """One program in one process: a fork or an exec starts it, an exec or the exit ends it."""

    id: int
    pid: int
    name: str
    start: int
    space: AddressSpace = field(default_factory=AddressSpace)
    end: int | None = None
    thread_names: dict[int, str] = field(default_factory=dict)
    live_threads: set[int] = field(default_factory=set)
    earlier_spaces: list[tuple[int, AddressSpace]] = field(default_factory=list)
    """Each with the time at which some of its code was replaced."""
    replaced_at: int | None = None
    stale_since: int | None = None
    """Since when the kernel's layout has shown code that is no longer there."""
    read_at: int = 0
    exited_threads: list[tuple[int, int]] = field(default_factory=list)
    expected: list[Binary] = field(default_factory=list)
    """What a command that has yet to exec is going to map, its executable first."""
    expected_settings: str = ""
    """The arguments and variables that it may get."""
    labels: dict[str, str] = field(default_factory=dict)

    def space_at(self, time: int) -> AddressSpace:
        return next((space for until, space in self.earlier_spaces if time < until), self.space)

    @property
    def spaces(self) -> list[AddressSpace]:
        return [*(space for _, space in self.earlier_spaces), self.space]

    def take_stale_since(self) -> int | None:
        """Call it when the kernel has got the current layout."""
        since, self.stale_since = self.stale_since, None
        return since

    def relabel(self, labels: dict[str, str]) -> bool:
        """Returns whether the labels have changed. An empty set changes nothing."""
        changed = bool(labels) and labels != self.labels
        self.labels = labels or self.labels
        return changed

    @property
    def any_thread(self) -> int:
        """An id under which /proc shows the process, even if its main thread has exited."""
        if self.pid in self.live_threads:
            return self.pid
        return min(self.live_threads, default=self.pid)


class Images:
    def __init__(self, sideband: Sideband, binaries: Binaries, deferred: DeferredProcesses) -> None:
        self._sideband = sideband
        self._binaries = binaries
        self._ids = itertools.count(1)
        self.deferred = deferred
        self._by_pid: dict[int, list[Image]] = {}
        self._changed: dict[Image, None] = {}
        self._missed = False
        self.reports = 0
        """The number of sideband records about the targets."""
        self.new_threads = self.new_processes = 0
        self.last_activity = 0
        """When a process that has an image last forked, exec'ed or mapped a file."""

    def __iter__(self) -> Iterator[Image]:
        return (image for history in self._by_pid.values() for image in history)

    def continue_ids_after(self, last: int) -> None:
        """For a daemon whose store holds the processes of earlier runs."""
        self._ids = itertools.count(last + 1)

    def wake(self, pids: Iterable[int], now: int) -> None:
        """Makes images of those of these processes that are deferred."""
        for pid in pids:
            if backlog := self.deferred.backlogs.pop(pid, None):
                self._wake(pid, backlog, now)

    def touch(self, image: Image) -> None:
        """Has the collectors look at it again."""
        self._changed[image] = None

    def knows(self, pid: int) -> bool:
        return pid in self._by_pid

    def current(self, pid: int) -> Image | None:
        history = self._by_pid.get(pid)
        return history[-1] if history and history[-1].end is None else None

    def at(self, pid: int, time: int, now: int) -> Image:
        """The image that a sample belongs to. An unknown PID is adopted, since BPF sampled it."""
        backlogs = self.deferred.backlogs
        if pid in backlogs and (backlogs[pid].start <= time or not self.knows(pid)):
            self._wake(pid, backlogs.pop(pid), now)
        history = self._by_pid.get(pid)
        if not history:
            return self.adopt(pid, now)
        return next((image for image in reversed(history) if image.start <= time), history[0])

    def adopt(self, pid: int, now: int, start: int | None = None) -> Image:
        """Starts to follow a running process. `start` is when its image began, if that is known."""
        followed: set[int] = set()
        # A thread that is born during a pass may have missed its parent's inheritance.
        for _ in range(3):
            new = [tid for tid in procfs.live_threads(pid) if tid not in followed]
            self._sideband.follow(new)
            followed.update(new)
        if previous := self.current(pid):
            self._end(previous, now)
        image = self._begin(pid, procfs.thread_name(pid) or f"[pid {pid}]", start or now)
        self._read_proc(image, now)
        return image

    def expect(self, pid: int, now: int, binaries: list[Binary], settings: str) -> None:
        """Starts to follow a process that is about to exec."""
        self._sideband.follow([pid])
        self._begin(pid, "", now, expected=binaries, expected_settings=settings)

    def reread(self, image: Image, now: int) -> Image | None:
        """For a pc in no known mapping. Returns the image that now describes the process, if any.

        The kernel does not report mremap, and stops reporting on a process at a set-uid exec,
        which it announces as an exit.
        """
        if now - image.read_at < _REREAD_NS or self._by_pid.get(image.pid, [None])[-1] is not image:
            return None
        image.read_at = now
        if image.end is None:
            # If code has been replaced, a record is on its way, and only that tells when.
            self._read_proc(image, now, replacing=False)
            return image
        if not procfs.executable_mappings(image.pid, image.pid, now):
            return None
        return self.adopt(image.pid, now, image.end)

    def catch_up(self, now: int) -> None:
        for record in self._sideband.read(now):
            if isinstance(record, Lost):
                self._reread_all(now)
                continue
            image = self.current(record.parent_pid if isinstance(record, Forked) else record.pid)
            if self._defer(record):
                self._count(record)
            elif image:
                self._count(record)
                if _changes_code(record):
                    self.last_activity = record.time
                self._apply(record)
        self.wake(self.deferred.take_due(now), now)

    def take_changed(self) -> list[Image]:
        """The images that began, ended, or changed a name or a mapping since the last call."""
        changed, self._changed = list(self._changed), {}
        return changed

    def take_missed(self) -> bool:
        """Whether sideband records were lost since the last call."""
        missed, self._missed = self._missed, False
        return missed

    def expire(self, now: int, needed: set[Image]) -> list[Image]:
        """Returns the images that no further sample can belong to."""
        horizon, gone = now - _REMEMBER_NS, []
        for image in [image for image in self if image not in needed]:
            image.earlier_spaces = [pair for pair in image.earlier_spaces if pair[0] > horizon]
            while image.exited_threads and image.exited_threads[0][0] < horizon:
                if (tid := image.exited_threads.pop(0)[1]) not in image.live_threads:
                    image.thread_names.pop(tid, None)
                    self._changed[image] = None
            if image.replaced_at is not None and now - image.replaced_at > _SETTLE_NS:
                image.space, image.replaced_at = image.space.settled(), None
                self._changed[image] = None
            if image.end is not None and image.end < horizon:
                gone.append(image)
                self._changed.pop(image, None)
                self._by_pid[image.pid].remove(image)
                if not self._by_pid[image.pid]:
                    del self._by_pid[image.pid]
        return gone

    def _defer(self, record: ProcessRecord) -> bool:
        """Keeps the record in a backlog, if its process is deferred."""
        if not 0 < record.pid < 2**31:  # or not of our PID namespace
            return False
        if isinstance(record, Forked) and record.pid != record.parent_pid:
            if previous := self.current(record.pid):
                self._end(previous, record.time)
            return self.deferred.defer_child(record, self.current(record.parent_pid))
        if self.deferred.system_wide and is_exec(record) and not self.current(record.pid):
            self.deferred.backlogs.setdefault(record.pid, Backlog(record.time))
        return self.deferred.keep(record)

    def _count(self, record: ProcessRecord) -> None:
        self.reports += 1
        if isinstance(record, Forked):
            self.new_threads += record.pid == record.parent_pid
            self.new_processes += record.pid != record.parent_pid

    def _wake(self, pid: int, backlog: Backlog, now: int) -> None:
        # The binaries of an inherited space are closed once no image has them.
        usable = all(binary.id in self._binaries.by_id for binary in backlog.space.binaries)
        if (backlog.name is None or not usable) and not backlog.execs:
            self.adopt(pid, now, backlog.start)
            return
        image = self._begin(pid, backlog.name or f"[pid {pid}]", backlog.start)
        if usable:
            image.space, image.replaced_at = backlog.space, backlog.replaced_at
        for record in backlog.records:
            if isinstance(record, Named) and record.by_exec:
                # A set-uid exec is announced as an exit first.
                self._begin(pid, record.name, record.time)
            else:
                self._apply(record._replace(tid=pid) if isinstance(record, Mapped) else record)

    def _reread_all(self, now: int) -> None:
        self._missed = True
        self.deferred.backlogs.clear()
        for image in list(self):
            if image.end is None:
                self._read_proc(image, now)

    def _apply(self, record: ProcessRecord) -> None:
        image = self.current(record.parent_pid if isinstance(record, Forked) else record.pid)
        if image is None:
            return
        match record:
            case Mapped():
                self._map(image, record)
            case Forked() if record.pid == image.pid:
                image.live_threads.add(record.tid)
                name = image.thread_names.get(record.parent_tid, image.name)
                image.thread_names[record.tid] = name
            case Forked():
                inherited = {"space": image.space, "replaced_at": image.replaced_at}
                self._begin(record.pid, image.name, record.time, **inherited)
            case Named() if record.by_exec:
                self._begin(record.pid, record.name, record.time)
            case Named():
                image.thread_names[record.tid] = record.name
                if record.tid == image.pid:
                    image.name = record.name
                self._changed[image] = None
            case Exited():
                image.live_threads.discard(record.tid)
                image.exited_threads.append((record.time, record.tid))
                if not image.live_threads:
                    self._end(image, record.time)

    def _begin(self, pid: int, name: str, time: int, **fields: Any) -> Image:
        image = Image(next(self._ids), pid, name, time, **fields)
        image.thread_names[pid] = name
        image.live_threads.add(pid)
        if previous := self.current(pid):
            self._end(previous, image.start)
        self._by_pid.setdefault(pid, []).append(image)
        self._changed[image] = None
        return image

    def _end(self, image: Image, time: int) -> None:
        image.end = time
        self._changed[image] = None

    def _map(self, image: Image, mapped: Mapped, replacing: bool = True) -> None:
        new, time = identify(mapped, image.space, self._binaries), mapped.time
        if displaced := image.space.displaced_by(new):
            if not replacing:
                return
            image.earlier_spaces.append((time, image.space))
            image.replaced_at = time
            if image.stale_since is None and not all(old.unsettled for old in displaced):
                image.stale_since = time
        if (space := image.space.plus(new)) is not image.space:
            image.space = space
            self._changed[image] = None

    def _read_proc(self, image: Image, now: int, replacing: bool = True) -> None:
        image.read_at = now
        image.live_threads = set(procfs.live_threads(image.pid))
        if not image.live_threads:
            self._end(image, now)
            return
        for tid in image.live_threads:
            image.thread_names[tid] = procfs.thread_name(tid) or image.name
        image.name = image.thread_names.get(image.pid, image.name)
        for mapped in procfs.executable_mappings(image.pid, image.any_thread, now):
            self._map(image, mapped, replacing)
        self._changed[image] = None


def _changes_code(record: ProcessRecord) -> bool:
    """A new process, an exec or a mapped file, after which more mappings are likely."""
    if isinstance(record, Forked):
        return record.pid != record.parent_pid
    return is_exec(record) or (isinstance(record, Mapped) and bool(record.inode))
