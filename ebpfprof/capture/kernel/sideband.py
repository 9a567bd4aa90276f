"""perf's sideband records of forks, execs, exits and executable mappings, in order of time.

They come from one of two kinds of perf event. Those on the targets' threads wake us at once and
cost other processes nothing, but the targets pay for them at every context switch and clone, and
for each wake-up. Those on the CPUs report on every process and cost next to nothing, because they
wake us only when their ring starts to fill.
"""

import contextlib
import mmap
import os
import resource
import select
import struct
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from ebpfprof.arch import PAGE_SIZE
from ebpfprof.capture.kernel import perf, prices
from ebpfprof.capture.kernel.perf import Flag

_RING_BYTES = 64 * PAGE_SIZE
# On a small host, one CPU may do all the forking.
_HOST_RING_BYTES = _RING_BYTES * (4 if (os.cpu_count() or 1) <= 8 else 1)
_USUAL_RECORD_BYTES = 256
# Following threads takes an event for each thread and CPU, and a copy of those at each clone.
# Beyond this many the target pays less if we read every process's records and discard most.
_MAX_THREAD_EVENTS = 1024
_MAX_INHERITED_EVENTS = 16
_SWITCHES_PER_WAKEUP = 256

# From include/uapi/linux/perf_event.h.
_LOST, _COMM, _EXIT, _FORK, _SAMPLE, _MMAP2 = 2, 3, 4, 7, 9, 10
_MISC_COMM_EXEC = 1 << 13
_SAMPLE_TIME = 4
_HEAD, _TAIL = 128, 129  # words of struct perf_event_mmap_page
_SIDEBAND = Flag.MMAP | Flag.MMAP2 | Flag.COMM | Flag.COMM_EXEC | Flag.TASK | Flag.SAMPLE_ID_ALL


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


class Lost(NamedTuple):
    """A ring was full. What it would have said must be read from /proc."""

    time: int


Record = Mapped | Named | Forked | Exited | Lost


def is_exec(record: Record) -> bool:
    return isinstance(record, Named) and record.by_exec


class _Switched(NamedTuple):
    """A thread has switched `_SWITCHES_PER_WAKEUP` more times."""

    time: int


class _Ring:
    """One CPU's ring. A dummy event of ours owns it, so that it outlives the targets."""

    def __init__(self, cpu: int, eager: bool) -> None:
        self.eager = eager
        """Each record wakes us."""
        self._bytes, wakeup = (_RING_BYTES, 1) if eager else (_HOST_RING_BYTES, _RING_BYTES // 4)
        # While any thread has an event, even ours, every context switch on the host is slower.
        tid = 0 if eager else perf.EVERY_PROCESS
        self.fd = perf.open_event(
            perf.SOFTWARE, perf.DUMMY, tid=tid, cpu=cpu, flags=Flag.WATERMARK, wakeup=wakeup
        )
        try:
            self._memory = mmap.mmap(self.fd, PAGE_SIZE + self._bytes)
        except PermissionError:  # for the limit on locked memory
            self._bytes = _RING_BYTES // 2
            self._memory = mmap.mmap(self.fd, PAGE_SIZE + self._bytes)

    def read(self) -> list[Record | _Switched]:
        with memoryview(self._memory).cast("Q") as words:
            head, tail = words[_HEAD], words[_TAIL]
            start = PAGE_SIZE + tail % self._bytes
            data = self._memory[start : start + head - tail]
            data += self._memory[PAGE_SIZE : PAGE_SIZE + head - tail - len(data)]
            words[_TAIL] = head
        records = list(_parse(data))
        # The kernel tells of a loss with its next record, which may never come.
        if len(data) > self._bytes - _USUAL_RECORD_BYTES:
            records.append(Lost(records[-1].time))
        return records

    def close(self) -> None:
        self._memory.close()
        os.close(self.fd)


class Sideband:
    def __init__(self, wakes_for_switches: bool = False) -> None:
        """With `wakes_for_switches`, a followed thread also wakes us when it switches often."""
        self._period = _SWITCHES_PER_WAKEUP if wakes_for_switches else 0
        self._cpus = perf.online_cpus()
        self._epoll = select.epoll()
        self._rings: dict[int, list[_Ring]] = {}
        """For each CPU. Only the last is still written to."""
        self._events: list[int] = []
        self._switches = 0
        self._cost_ns = 0
        self.host_wide = False
        """Then no record wakes us until a ring starts to fill."""
        self.early: list[Record] = []
        """Read, but held back for the next call."""

    def fileno(self) -> int:
        return self._epoll.fileno()

    def follow(self, tids: list[int]) -> None:
        """Reports on these threads and all that they start; perhaps on others too."""
        cpus = len(self._cpus)
        most = min(_MAX_THREAD_EVENTS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        if len(self._events) + len(tids) * cpus > most or cpus > _MAX_INHERITED_EVENTS:
            self.follow_all()
        elif not self.host_wide:
            for tid in tids:
                with contextlib.suppress(ProcessLookupError):
                    self._open(perf.CONTEXT_SWITCHES, tid, _SIDEBAND | Flag.INHERIT, self._period)

    def follow_all(self) -> None:
        """Takes the events off the targets' threads, for good."""
        if not self.host_wide:
            self.count_switches()
            self.host_wide = True
            self._open_on_cpus()

    def follow_new_cpus(self, now: int) -> None:
        """What happened on a CPU between its coming online and this call is missed."""
        before, self._cpus = self._cpus, perf.online_cpus()
        if set(self._cpus) - set(before):
            self.host_wide = True
            self._open_on_cpus()
            self.early.append(Lost(now))

    def read(self, now: int) -> list[Record]:
        """All records up to `now`. A later one may follow one that another CPU's ring holds."""
        new = (item for rings in self._rings.values() for item in self._take(rings))
        records = sorted([*self.early, *new], key=attrgetter("time"))
        self.early = [item for item in records if item.time > now]
        return records[: len(records) - len(self.early)]

    def count_switches(self) -> None:
        """Brings the cost up to date. That interrupts the threads that are running."""
        if self._events and not self.host_wide:
            before, self._switches = self._switches, sum(map(perf.count, self._events))
            self._cost_ns += (self._switches - before) * prices.SWITCH_NS

    def take_cost_ns(self) -> int:
        """What the events on their threads have cost the targets since the last call."""
        cost, self._cost_ns = self._cost_ns, 0
        return cost

    def unfollow(self) -> None:
        self.count_switches()
        while self._events:
            os.close(self._events.pop())

    def _take(self, rings: list[_Ring]) -> Iterator[Record]:
        """The records of one CPU."""
        records: list[Record] = []
        for ring in rings:
            new = ring.read()
            records += (item for item in new if not isinstance(item, _Switched))
            if ring.eager and new:
                copies = len(self._cpus) * sum(isinstance(item, Forked) for item in new)
                self._cost_ns += len(new) * prices.WAKEUP_NS + copies * prices.COPY_NS
                if any(isinstance(item, _Switched) for item in new):
                    self.count_switches()
        while len(rings) > 1:
            self._epoll.unregister(rings[0].fd)
            rings.pop(0).close()
        return _deduplicated(sorted(records, key=attrgetter("time")))

    def _open_on_cpus(self) -> None:
        replaced, self._events = self._events, []
        self._open(perf.DUMMY, perf.EVERY_PROCESS, _SIDEBAND)
        for fd in replaced:
            os.close(fd)

    def _open(self, counter: int, tid: int, flags: Flag, period: int = 0) -> None:
        for cpu in self._cpus:
            with perf.unless_offline():
                ring = self._ring(cpu)
                fd = perf.open_event(
                    perf.SOFTWARE,
                    counter,
                    tid=tid,
                    cpu=cpu,
                    flags=flags,
                    period=period,
                    sample_type=_SAMPLE_TIME,
                )
                self._events.append(fd)
                perf.redirect(fd, ring.fd)

    def _ring(self, cpu: int) -> _Ring:
        rings, eager = self._rings.setdefault(cpu, []), not self.host_wide
        if not rings or rings[-1].eager != eager:
            rings.append(_Ring(cpu, eager))
            self._epoll.register(rings[-1].fd, select.EPOLLIN)
        return rings[-1]


def _parse(data: bytes) -> Iterator[Record | _Switched]:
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
            yield Lost(moment)
        elif kind == _SAMPLE:
            yield _Switched(moment)


def _deduplicated(records: Iterable[Record]) -> Iterator[Record]:
    """While `follow_all` takes over, two events report the same fork, exec or exit."""
    last: Record | None = None
    for item in records:
        if not (type(item) is type(last) and last and item[1:] == last[1:]):
            yield item
        last = item


def _text(field: bytes) -> str:
    return os.fsdecode(field.partition(b"\0")[0])
