"""The job that reads a process's heaps."""

import gc
import time
from collections.abc import Sequence

import msgspec
import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.common.snapshots import Parts, Snapshot
from ebpfprof.common.watchpoints import Answer, Inquiry
from ebpfprof.worker.job import Job

_NO_HOLDERS = "No holders were found"
_TAKEN_IN_FULL = "taken in full"


class MappedFile(msgspec.Struct, array_like=True):
    id: tuple[int, int]
    """The device and the inode."""
    descriptors: int
    """Its own, and those of what may be its debug files."""
    is_binary: bool


class Placed(msgspec.Struct, array_like=True):
    """The object that a watched address lies in."""

    holder: int
    type: str | None
    """None if it lies in no heap that was read."""
    size: int


class Taken(msgspec.Struct):
    snapshot: Snapshot
    read_at_ns: int
    """The monotonic time at which the heaps' objects were listed."""
    placed: list[Placed | None] = []
    """For each watched address."""
    findings: list[Answer | None] = []
    """For each inquiry."""


class TakeSnapshot(Job[Taken | None]):
    """None if the process has gone. Files: its mem, pagemap and maps, then those of `files`."""

    seconds = 300.0

    series: int
    """The same for all snapshots of one process."""
    rss: Parts
    """With all anonymous memory under `other`."""
    files: list[MappedFile]
    stack_pointers: list[int]
    watched: I64 = msgspec.field(default_factory=lambda: np.zeros(0, np.int64))
    watched_sizes: I64 = msgspec.field(default_factory=lambda: np.zeros(0, np.int64))
    """0 where it is not known."""
    inquiries: list[Inquiry] = msgspec.field(default_factory=list)

    def run(self, files: Sequence[int]) -> Taken | None:
        try:
            return self._take(files)
        finally:
            gc.collect()  # A few objects in cycles hold all of the arrays.

    def _take(self, files: Sequence[int]) -> Taken | None:
        from ebpfprof.worker.snapshot.census import Census
        from ebpfprof.worker.snapshot.inquiries import answer
        from ebpfprof.worker.snapshot.memory import Gone
        from ebpfprof.worker.snapshot.outline import outline
        from ebpfprof.worker.snapshot.readers import TOO_LITTLE_MEMORY, isolated, read_heaps
        from ebpfprof.worker.snapshot.targets import open_target

        began, taken = time.thread_time_ns(), None
        try:
            listing = read_heaps(target := open_target(self, files))
        except Gone:
            return None

        def in_full() -> Taken:
            census = Census(target, listing)
            findings = answer(target, census, self.inquiries)
            snapshot = census.snapshot(self.rss)
            placed = census.place(self.watched, self.watched_sizes, snapshot)
            target.kept[_TAKEN_IN_FULL] = True
            return Taken(snapshot, listing.read_at_ns, placed, findings)

        try:
            with isolated(target, _NO_HOLDERS):
                taken = in_full()
        except MemoryError:
            target.problems.append(f"{_NO_HOLDERS}: {TOO_LITTLE_MEMORY}.")
        except Gone:
            if _TAKEN_IN_FULL in target.kept:
                return None  # The earlier snapshot says more.
            target.problems.append(f"{_NO_HOLDERS}: the process exited or called exec meanwhile.")
        if taken is None:
            gc.collect()
            snapshot = outline(target, listing.heaps, self.rss)
            taken = Taken(
                snapshot,
                listing.read_at_ns,
                [None] * len(self.watched),
                [None] * len(self.inquiries),
            )
        taken.snapshot.cpu_ns = time.thread_time_ns() - began
        return taken
