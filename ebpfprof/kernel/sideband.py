"""The kernel's own news of forks, execs, exits and executable mappings, in order of time."""

import contextlib
import errno
import mmap
import os
import resource
import struct
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ebpfprof.kernel import perf
from ebpfprof.kernel.perf import Flag
from ebpfprof.kernel.x86_64 import PAGE_SIZE
from ebpfprof.units import SECOND

_RING_BYTES = 64 * PAGE_SIZE
_USUAL_RECORD_BYTES = 256
# Following threads takes an event for each thread and CPU, and a copy of those at each clone.
# Beyond this many it is cheaper for the target that we hear of every process and discard most.
_MAX_THREAD_EVENTS = 1024
_MAX_INHERITED_EVENTS = 16
# The kernel also switches a thread's events along with it, which takes about half a microsecond.
_MAX_SWITCHES_A_SECOND = 10_000

# From include/uapi/linux/perf_event.h.
_LOST, _COMM, _EXIT, _FORK, _MMAP2 = 2, 3, 4, 7, 10
_MISC_COMM_EXEC = 1 << 13
_SAMPLE_TIME = 4
_HEAD, _TAIL = 128, 129  # words of struct perf_event_mmap_page
_NEWS = Flag.MMAP | Flag.MMAP2 | Flag.COMM | Flag.COMM_EXEC | Flag.TASK | Flag.SAMPLE_ID_ALL


class Mapped(NamedTuple):
    time: int
    pid: int
    tid: int
    start: int
    end: int
    offset: int
    device: int
    inode: int
    path: str


class Named(NamedTuple):
    time: int
    pid: int
    tid: int
    name: str
    by_exec: bool


class Forked(NamedTuple):
    time: int
    pid: int
    parent_pid: int
    tid: int
    parent_tid: int


class Exited(NamedTuple):
    time: int
    pid: int
    tid: int


class Missed(NamedTuple):
    """A ring was full. What it would have said must be read from /proc."""

    time: int


News = Mapped | Named | Forked | Exited | Missed


class Sideband:
    def __init__(self, prompt: bool = True) -> None:
        """Unless `prompt`, news wakes nobody until a ring starts to fill."""
        self._wakeup = 1 if prompt else _RING_BYTES // 4
        self._cpus = perf.online_cpus()
        self._owners: dict[int, int] = {}
        self._rings: list[mmap.mmap] = []
        self._add_rings()
        self._events: list[int] = []
        self._hears_all = False
        self._switches, self._counted_at = 0, time.monotonic_ns()
        self.early: list[News] = []
        """Read, but held back for the next call."""

    @property
    def fds(self) -> list[int]:
        """One of these is readable when there is news."""
        return list(self._owners.values())

    def follow(self, tids: list[int]) -> None:
        """Reports on these threads and all that they start; perhaps on others too."""
        cpus = len(self._owners)
        most = min(_MAX_THREAD_EVENTS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        if len(self._events) + len(tids) * cpus > most or cpus > _MAX_INHERITED_EVENTS:
            self.follow_all()
        elif not self._hears_all:
            for tid in tids:
                with contextlib.suppress(ProcessLookupError):
                    self._open(tid, _NEWS | Flag.INHERIT)

    def follow_all(self) -> None:
        if not self._hears_all:
            self._hears_all = True
            replaced, self._events = self._events, []
            self._open(perf.EVERY_PROCESS, _NEWS)
            for fd in replaced:
                os.close(fd)

    def spare_busy_switchers(self, now: int) -> None:
        """Takes the events off threads that switch so often that these slow them."""
        if self._hears_all or now - self._counted_at < SECOND // 2:
            return
        before, self._switches = self._switches, sum(map(perf.count, self._events))
        elapsed, self._counted_at = now - self._counted_at, now
        if (self._switches - before) * SECOND > _MAX_SWITCHES_A_SECOND * elapsed:
            self.follow_all()

    def follow_new_cpus(self, now: int) -> None:
        """What happened on a CPU between its coming online and this call is missed."""
        before, self._cpus = self._cpus, perf.online_cpus()
        if set(self._cpus) - set(before):
            self._add_rings()
            self._hears_all = False
            self.follow_all()
            self.early.append(Missed(now))

    def read(self, now: int) -> list[News]:
        """All news up to `now`. Later news may follow something that another CPU's ring holds."""
        news = self.early + [item for ring in self._rings for item in _once(_parse(_take(ring)))]
        news.sort(key=lambda item: item.time)
        self.early = [item for item in news if item.time > now]
        return news[: len(news) - len(self.early)]

    def unfollow(self) -> None:
        while self._events:
            os.close(self._events.pop())

    def _add_rings(self) -> None:
        """The rings belong to silent events of our own, which do not hang up with a target."""
        for cpu in set(self._cpus) - self._owners.keys():
            owner = self._owners[cpu] = perf.open_event(
                perf.SOFTWARE, perf.DUMMY, tid=0, cpu=cpu, flags=Flag.WATERMARK, wakeup=self._wakeup
            )
            self._rings.append(mmap.mmap(owner, PAGE_SIZE + _RING_BYTES))

    def _open(self, tid: int, flags: Flag) -> None:
        for cpu, owner in self._owners.items():
            try:
                fd = perf.open_event(
                    perf.SOFTWARE,
                    perf.DUMMY if tid == perf.EVERY_PROCESS else perf.CONTEXT_SWITCHES,
                    tid=tid,
                    cpu=cpu,
                    flags=flags,
                    sample_type=_SAMPLE_TIME,
                )
            except OSError as error:
                if error.errno == errno.ENODEV:  # it has gone offline
                    continue
                raise
            self._events.append(fd)
            perf.redirect(fd, owner)


def _take(ring: mmap.mmap) -> bytes:
    with memoryview(ring).cast("Q") as words:
        head, tail = words[_HEAD], words[_TAIL]
        start = PAGE_SIZE + tail % _RING_BYTES
        data = ring[start : start + head - tail]
        data += ring[PAGE_SIZE : PAGE_SIZE + head - tail - len(data)]
        words[_TAIL] = head
    return data


def _parse(data: bytes) -> Iterator[News]:
    at = 0
    while at < len(data):
        kind, misc, size = struct.unpack_from("<IHH", data, at)
        body = data[at + 8 : at + size - 8]
        at += size
        (moment,) = struct.unpack_from("<Q", data, at - 8)
        if kind == _MMAP2:
            pid, tid, start, length, offset, major, minor, inode = struct.unpack_from(
                "<2I3Q2IQ", body
            )
            device, path = os.makedev(major, minor), _text(body[64:])
            yield Mapped(moment, pid, tid, start, start + length, offset, device, inode, path)
        elif kind == _COMM:
            pid, tid = struct.unpack_from("<2I", body)
            yield Named(moment, pid, tid, _text(body[8:]), bool(misc & _MISC_COMM_EXEC))
        elif kind == _FORK:
            yield Forked(moment, *struct.unpack_from("<4I", body))
        elif kind == _EXIT:
            yield Exited(moment, *struct.unpack_from("<I4xI", body))
        elif kind == _LOST:
            yield Missed(moment)
    # The kernel tells of a loss with its next record, which may never come.
    if len(data) > _RING_BYTES - _USUAL_RECORD_BYTES:
        yield Missed(moment)


def _once(news: Iterable[News]) -> Iterator[News]:
    """While `follow_all` takes over, two events tell of the same fork or exec."""
    last: News | None = None
    for item in news:
        if not (isinstance(item, Forked | Named) and last and item[1:] == last[1:]):
            yield item
        last = item


def _text(field: bytes) -> str:
    return os.fsdecode(field.partition(b"\0")[0])
