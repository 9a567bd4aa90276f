"""News of processes that have not been sampled, kept unread in case they are.

Most processes of a host are idle or too short to be sampled, or lie outside the profiled cgroup,
and most children of a shell loop are too short. Nothing of theirs is opened or read. Dropping a
backlog is safe: /proc describes a live process.
"""

from collections import deque
from dataclasses import dataclass, field

from ebpfprof.capture.kernel.sideband import Exited, Forked, Mapped, Named
from ebpfprof.capture.process.space import AddressSpace
from ebpfprof.common.units import MILLISECOND, SECOND

_KEEP_NS = 30 * SECOND
_KEEP_EXITED_NS = 3 * SECOND
_MAX_NEWS = 512
_MAX_FORKS_A_SECOND = 20
DEFERRAL_NS = 100 * MILLISECOND

Item = Mapped | Named | Forked | Exited


@dataclass
class Backlog:
    start: int
    name: str | None = None
    """What it inherited, or None if we know nothing of it before its first exec."""
    space: AddressSpace = field(default_factory=AddressSpace)
    replaced_at: int | None = None
    news: list[Item] = field(default_factory=list)
    threads: int = 1
    end: int | None = None

    @property
    def execs(self) -> list[int]:
        """Places in `news`."""
        return [at for at, item in enumerate(self.news) if isinstance(item, Named) and item.by_exec]


class DeferredProcesses:
    """Of every process that starts."""

    def __init__(self) -> None:
        self.backlogs: dict[int, Backlog] = {}

    def in_fork_storm(self, now: int) -> bool:
        """Whether a process that starts now is put aside."""
        return True

    def takes(self, fork: Forked, of_image: bool) -> bool:
        """Whether the child gets a backlog. `of_image` if its parent has an image."""
        return True

    def defers_unrelated(self) -> bool:
        return True

    def take_due(self, now: int) -> list[int]:
        """Those that are due an image, though they have not been sampled."""
        return []

    def next_due(self) -> int | None:
        return None

    def begin(self, pid: int, time: int) -> Backlog:
        self.backlogs[pid] = backlog = Backlog(time)
        return backlog

    def inherit(self, child: Backlog, fork: Forked) -> None:
        """Gives the child what a dormant parent had mapped."""
        if (parent := self.backlogs.get(fork.parent_pid)) is None:
            return
        execs = parent.execs
        if not execs:
            child.name, child.space = parent.name, parent.space
            child.replaced_at = parent.replaced_at
        for item in parent.news[max(execs, default=0) :]:
            if isinstance(item, Mapped):
                child.news.append(item._replace(time=fork.time, pid=fork.pid))
            elif isinstance(item, Named) and item.tid == item.pid and (child.name or execs):
                child.name = item.name

    def keep(self, item: Item) -> bool:
        """False if its process has no backlog."""
        if (backlog := self.backlogs.get(item.pid)) is None:
            return False
        backlog.news.append(item)
        if isinstance(item, Exited):
            backlog.threads -= 1
            backlog.end = None if backlog.threads > 0 else item.time
        elif isinstance(item, Forked):
            backlog.threads += 1
        elif isinstance(item, Named) and item.by_exec:
            # A set-uid exec is announced as an exit first.
            backlog.threads, backlog.end = 1, None
        if len(backlog.news) > _MAX_NEWS:
            self._overflow(item.pid)
        return True

    def expire(self, now: int) -> list[tuple[int, int]]:
        """Drops old backlogs. Returns the PID and the time of exit of those that have ended."""
        ended = [
            (pid, kept.end)
            for pid, kept in self.backlogs.items()
            if kept.end is not None and kept.end < now - _KEEP_EXITED_NS
        ]
        for pid, _ in ended:
            del self.backlogs[pid]
        self.backlogs = {
            pid: kept for pid, kept in self.backlogs.items() if kept.start > now - _KEEP_NS
        }
        return ended

    def _overflow(self, pid: int) -> None:
        del self.backlogs[pid]


class DeferredChildren(DeferredProcesses):
    """Of the targets' descendants while those come in swarms, until they have lived a while."""

    def __init__(self, enabled: bool = True) -> None:
        super().__init__()
        self._enabled = enabled
        self._forks: deque[int] = deque(maxlen=_MAX_FORKS_A_SECOND)
        self._young: deque[tuple[int, Backlog]] = deque()

    def in_fork_storm(self, now: int) -> bool:
        many = len(self._forks) == _MAX_FORKS_A_SECOND and self._forks[0] > now - SECOND
        return self._enabled and many

    def takes(self, fork: Forked, of_image: bool) -> bool:
        if not of_image and fork.parent_pid not in self.backlogs:
            return False
        takes = not of_image or self.in_fork_storm(fork.time)
        self._forks.append(fork.time)
        return takes

    def defers_unrelated(self) -> bool:
        return False

    def begin(self, pid: int, time: int) -> Backlog:
        self._young.append((pid, backlog := super().begin(pid, time)))
        return backlog

    def take_due(self, now: int) -> list[int]:
        grown = []
        while (due := self.next_due()) is not None and due <= now:
            grown.append(self._young.popleft()[0])
        return grown

    def next_due(self) -> int | None:
        while self._young:
            pid, backlog = self._young[0]
            if backlog.end is None and self.backlogs.get(pid) is backlog:
                return backlog.start + DEFERRAL_NS
            self._young.popleft()
        return None

    def _overflow(self, pid: int) -> None:
        """Its backlog is read soon enough."""
