"""Sideband records of processes that have not been sampled, kept unread in case they are.

Most processes of a host are idle or too short to be sampled, or lie outside the profiled cgroup,
and most children of a shell loop are too short. Nothing of theirs is opened or read. Dropping a
backlog is safe: /proc describes a live process.
"""

from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec

from ebpfprof.capture.kernel.sideband import Exited, Forked, Mapped, Named, is_exec
from ebpfprof.capture.process.space import AddressSpace
from ebpfprof.common.units import MILLISECOND, SECOND

if TYPE_CHECKING:
    from ebpfprof.capture.process.images import Image

_KEEP_NS = 30 * SECOND
_KEEP_EXITED_NS = 3 * SECOND
_MAX_RECORDS = 512
_MAX_FORKS_A_SECOND = 20
DEFERRAL_NS = 100 * MILLISECOND

ProcessRecord = Mapped | Named | Forked | Exited


class Backlog(msgspec.Struct):
    start: int
    name: str | None = None
    """What it inherited, or None if we know nothing of it before its first exec."""
    space: AddressSpace = AddressSpace()
    replaced_at: int | None = None
    records: list[ProcessRecord] = []
    threads: int = 1
    end: int | None = None

    @property
    def execs(self) -> list[int]:
        """The indexes of the execs in `records`."""
        return [at for at, record in enumerate(self.records) if is_exec(record)]

    def for_child(self, fork: Forked) -> "Backlog":
        """A child inherits what its parent has mapped since its last exec."""
        execs, records = self.execs, list[ProcessRecord]()
        name = None if execs else self.name
        for record in self.records[max(execs, default=0) :]:
            if isinstance(record, Mapped):
                records.append(record._replace(time=fork.time, pid=fork.pid))
            elif isinstance(record, Named) and record.tid == record.pid and (name or execs):
                name = record.name
        if execs:
            return Backlog(fork.time, name, records=records)
        return Backlog(fork.time, name, self.space, self.replaced_at, records)


class DeferredProcesses:
    """In a system-wide run, every new process is deferred until it is sampled. Otherwise only the
    targets' descendants are, during a fork storm, and only until they have lived a while."""

    def __init__(self, *, system_wide: bool, in_storms: bool) -> None:
        self.system_wide, self._in_storms = system_wide, in_storms
        self.backlogs: dict[int, Backlog] = {}
        self._forks: deque[int] = deque(maxlen=_MAX_FORKS_A_SECOND)
        self._young: deque[tuple[int, Backlog]] = deque()

    def in_fork_storm(self, now: int) -> bool:
        """Whether a process that starts now is deferred."""
        many = len(self._forks) == _MAX_FORKS_A_SECOND and self._forks[0] > now - SECOND
        return self.system_wide or (self._in_storms and many)

    def defer_child(self, fork: Forked, parent: "Image | None") -> bool:
        """Returns whether the new process has got a backlog."""
        self.backlogs.pop(fork.pid, None)
        deferred_parent = self.backlogs.get(fork.parent_pid)
        if not (self.system_wide or parent or deferred_parent):
            return False
        in_storm = self.in_fork_storm(fork.time)
        self._forks.append(fork.time)
        if parent is None:
            backlog = deferred_parent.for_child(fork) if deferred_parent else Backlog(fork.time)
        elif in_storm:
            backlog = Backlog(fork.time, parent.name, parent.space, parent.replaced_at)
        else:
            return False
        self.backlogs[fork.pid] = backlog
        if not self.system_wide:
            self._young.append((fork.pid, backlog))
        return True

    def take_due(self, now: int) -> Iterator[int]:
        """The processes that are old enough for an image, though they have not been sampled."""
        while (due := self.next_due()) is not None and due <= now:
            yield self._young.popleft()[0]

    def next_due(self) -> int | None:
        while self._young:
            pid, backlog = self._young[0]
            if backlog.end is None and self.backlogs.get(pid) is backlog:
                return backlog.start + DEFERRAL_NS
            self._young.popleft()
        return None

    def keep(self, record: ProcessRecord) -> bool:
        """False if its process has no backlog."""
        if (backlog := self.backlogs.get(record.pid)) is None:
            return False
        backlog.records.append(record)
        if isinstance(record, Exited):
            backlog.threads -= 1
            backlog.end = None if backlog.threads > 0 else record.time
        elif isinstance(record, Forked):
            backlog.threads += 1
        elif is_exec(record):
            # A set-uid exec is announced as an exit first.
            backlog.threads, backlog.end = 1, None
        if self.system_wide and len(backlog.records) > _MAX_RECORDS:
            del self.backlogs[record.pid]
        return True

    def expire(self, now: int) -> list[tuple[int, int]]:
        """Drops old backlogs. Returns the PID and the time of exit of those that have ended."""
        ended = [
            (pid, kept.end)
            for pid, kept in self.backlogs.items()
            if kept.end is not None and kept.end < now - _KEEP_EXITED_NS
        ]
        old = [pid for pid, kept in self.backlogs.items() if kept.start <= now - _KEEP_NS]
        for pid in {*old, *dict(ended)}:
            del self.backlogs[pid]
        return ended
