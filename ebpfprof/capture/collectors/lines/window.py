"""One time for which a process's watchpoints are set."""

import contextlib
import itertools
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ebpfprof.capture.kernel import perf, prices
from ebpfprof.capture.kernel.bpf import BpfObject
from ebpfprof.capture.process import procfs
from ebpfprof.capture.process.images import Image
from ebpfprof.capture.process.resident import resident_memory
from ebpfprof.common.arrays import I64, Rows
from ebpfprof.common.watchpoints import CONTENT_WORDS, Tail, Watchpoint

_NUMBERS = itertools.count(1)


class Plan(NamedTuple):
    points: Sequence[Watchpoint]
    tail: Tail | None
    """None if the container's length is watched, or the births of lost objects."""
    most_hits: int
    walks_ns: int
    """When stacks have taken this long, the remaining hits get none."""
    origins: Sequence[int] = ()
    """If there are any, only their hits get stacks."""
    reads_contents: bool = False
    longest_ns: int | None = None


class Window:
    """The kernel itself ends each thread's events after `most_hits`, so a profiler that is stopped
    or starved cannot hold the target up. It does that only for events that are not inherited."""

    def __init__(self, bpf: BpfObject, image: Image, tids: Sequence[int], plan: Plan) -> None:
        """Raises OSError if a thread has gone or has no debug register to spare."""
        self.number, self.image, self.plan = next(_NUMBERS), image, plan
        self._tids = frozenset(tids)
        self._watches, self._fds = bpf.maps["watches"], list[int]()
        self._hits: Rows = np.zeros(0, bpf.types.struct("watch_hit"))
        self.traps = self._switches = self.closed_at = 0
        self.contents: dict[int, I64] = {}
        """By the time of the last birth at each address."""
        with contextlib.ExitStack() as undo:
            undo.callback(self._release)
            self._watches.put(image.pid, _packed(plan, self.number, self._watches.value))
            for tid, point in itertools.product(tids, plan.points):
                self._fds.append(_open(tid, point))
                perf.attach(self._fds[-1], bpf.programs["on_watchpoint"])
            self._switches_before = self._count_switches()
            for fd in self._fds:
                perf.enable_for(fd, plan.most_hits)
            self.opened_at = time.monotonic_ns()
            undo.pop_all()

    @property
    def is_full(self) -> bool:
        return len(self._hits) >= self.plan.most_hits

    @property
    def switches_ns(self) -> int:
        """What it has cost to load the debug registers whenever a thread got a CPU."""
        return self._switches * prices.SWITCH_NS

    @property
    def walks_ns(self) -> int:
        return int(self._hits["cost"].sum())

    @property
    def hits_ns(self) -> int:
        return self.traps * prices.WATCHPOINT_NS + self.walks_ns

    @property
    def cost_ns(self) -> int:
        return self.hits_ns + self.switches_ns + prices.WINDOW_NS

    @property
    def hits(self) -> Rows:
        """Those of the time in which every event was enabled."""
        times = self._hits["time"]
        own: Rows = self._hits[(times >= self.opened_at) & (times <= self.closed_at)]
        return own

    def receive(self, hits: Rows) -> None:
        own = hits[hits["window"] == self.number]
        self._hits = np.concatenate([self._hits, own], dtype=own.dtype)

    def read_contents(self) -> None:
        """While the window is open, so that it sees any object that replaces one of these."""
        addresses = self._hits["word"][::-1]
        addresses, newest = np.unique(addresses, return_index=True)
        times, words = self._hits["time"][::-1][newest], addresses[:, None] & -8
        with contextlib.suppress(OSError), resident_memory(self.image.any_thread) as memory:
            found = memory.read((words + 8 * np.arange(CONTENT_WORDS)).astype(np.uint64))
            self.contents = dict(zip(times.tolist(), found.values.view(np.int64), strict=True))

    def close(self) -> None:
        self.closed_at = time.monotonic_ns()
        try:
            self.traps = sum(map(perf.count, self._fds))
        finally:
            self._release()
        self._switches = max(0, self._count_switches() - self._switches_before)

    def saw_everything(self) -> bool:
        """False if a hit was lost, or a thread ran that was not watched."""
        image = self.image
        exited = (tid for when, tid in image.exited_threads if when > self.opened_at)
        all_arrived = len(self._hits) >= min(self.traps, self.plan.most_hits)
        return all_arrived and self._tids.issuperset([*image.live_threads, *exited])

    def _count_switches(self) -> int:
        statuses = (procfs.status(tid) for tid in self._tids)
        labels = "voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"
        return sum(int(own[label][0]) for own in statuses for label in labels if label in own)

    def _release(self) -> None:
        while self._fds:
            os.close(self._fds.pop())
        self._watches.delete(self.image.pid)


def _open(tid: int, point: Watchpoint) -> int:
    if point.trigger.on_reads:  # The BPF program reads the rest of the word.
        return perf.open_watchpoint(tid, point.address + 7, on_reads=True)
    return perf.open_watchpoint(tid, point.address, on_reads=False)


def _packed(plan: Plan, number: int, struct: np.dtype[Any]) -> bytes:
    watch = np.zeros(1, struct)
    watch["window"], watch["hits_left"], watch["walk_ns_left"] = (
        number,
        plan.most_hits,
        plan.walks_ns,
    )
    for slot, point in enumerate(plan.points):
        watch["points"][0, slot] = msgspec.structs.astuple(point)
    watch["origins"][0, : len(plan.origins)] = plan.origins
    if plan.tail:
        watch["tail"] = msgspec.structs.astuple(plan.tail)
    return watch.tobytes()
