"""The job that reads a process's heaps."""

import time
from collections.abc import Sequence

import msgspec
import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.common.snapshots import Parts, Snapshot
from ebpfprof.worker.job import Job


class MappedFile(msgspec.Struct, array_like=True):
    id: tuple[int, int]
    """The device and the inode."""
    descriptors: int
    """Its own, and those of what may be its debug files."""
    is_binary: bool


class Placed(msgspec.Struct, array_like=True):
    """The object that a watched address lies in."""

    holder: int
    type: str
    size: int


class Taken(msgspec.Struct):
    snapshot: Snapshot
    read_at_ns: int
    """The monotonic time at which the heaps' objects were listed."""
    placed: list[Placed | None] = []
    """For each watched address."""
    entries: dict[int, int] = {}
    """By holder: the address of the object that its path leads to."""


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

    def run(self, files: Sequence[int]) -> Taken | None:
        from ebpfprof.worker.snapshot.census import Census
        from ebpfprof.worker.snapshot.memory import Gone
        from ebpfprof.worker.snapshot.targets import open_target

        began = time.thread_time_ns()
        try:
            census = Census(open_target(self, files))
            snapshot = census.snapshot(self.rss)
        except Gone:
            return None
        objects, tree = census.objects, census.tree
        placed = [
            Placed(
                int(tree.of_objects[index]),
                objects.type_table[int(objects.types[index])].name,
                int(objects.sizes[index]),
            )
            if index >= 0
            else None
            for index in objects.find(self.watched).tolist()
        ]
        entries = {holder: int(objects.addresses[index]) for holder, index in tree.entries.items()}
        snapshot.cpu_ns = time.thread_time_ns() - began
        return Taken(snapshot, census.read_at_ns, placed, entries)
