"""News of processes that have not been sampled, kept unread in case they are.

Most processes of a host are idle or too short to be sampled, or lie outside the profiled cgroup.
Nothing of theirs is opened or read. Dropping a backlog is safe: /proc describes a live process.
"""

from dataclasses import dataclass, field

from ebpfprof.kernel.sideband import Exited, Forked, Mapped, Named
from ebpfprof.process.space import AddressSpace
from ebpfprof.units import SECOND

_KEEP_NS = 30 * SECOND
_KEEP_EXITED_NS = 3 * SECOND
_MAX_NEWS = 512

Item = Mapped | Named | Forked | Exited


@dataclass
class Backlog:
    start: int
    keep_until: int
    name: str | None = None
    """What it inherited, or None if we know nothing of it before its first exec."""
    space: AddressSpace = field(default_factory=AddressSpace)
    news: list[Item] = field(default_factory=list)

    @property
    def execs(self) -> list[int]:
        """Places in `news`."""
        return [at for at, item in enumerate(self.news) if isinstance(item, Named) and item.by_exec]


class Dormant:
    def __init__(self) -> None:
        self.backlogs: dict[int, Backlog] = {}

    def begin(self, pid: int, time: int) -> Backlog:
        self.backlogs[pid] = backlog = Backlog(time, time + _KEEP_NS)
        return backlog

    def inherit(self, child: Backlog, fork: Forked) -> None:
        """Gives the child what a dormant parent had mapped."""
        if (parent := self.backlogs.get(fork.parent_pid)) is None:
            return
        execs = parent.execs
        if not execs:
            child.name, child.space = parent.name, parent.space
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
        if len(backlog.news) > _MAX_NEWS:
            del self.backlogs[item.pid]
        elif isinstance(item, Exited) and item.tid == item.pid:
            backlog.keep_until = item.time + _KEEP_EXITED_NS
        return True

    def expire(self, now: int) -> None:
        self.backlogs = {pid: kept for pid, kept in self.backlogs.items() if kept.keep_until > now}
