"""What snapshots leave in a recording. Each fact's key begins with its process id."""

import itertools
from collections.abc import Container

import msgspec

from ebpfprof.common.snapshots import NO_HOLDER, Fate, Parts, Role, Snapshot
from ebpfprof.recording.facts import Fact


class LatestSnapshot(Fact):
    kind = "memory"
    process: int
    time_ns: int
    snapshot: Snapshot

    def is_valid(self, processes: Container[int], stack_count: int) -> bool:
        holders = enumerate(self.snapshot.holders)
        return self.process in processes and all(NO_HOLDER <= h.parent < n for n, h in holders)


class TypeHistory(msgspec.Struct, array_like=True):
    name: str
    role: Role
    managed: bool
    objects: list[int | None]
    bytes: list[int | None]


class HolderHistory(msgspec.Struct, array_like=True):
    """Each list has a figure for each snapshot, or None if the snapshot did not have it."""

    path: str
    parent: str | None
    fate: Fate
    bytes: list[int | None]
    resident_bytes: list[int | None]
    types: list[TypeHistory]
    internal: bool = False


class MemoryHistory(Fact):
    """Snapshots from all through the time for which a process was watched."""

    kind = "memory.history"
    process: int
    times_ns: list[int]
    parts: list[Parts]
    holders: list[HolderHistory]
    """Those whose size changed. Each comes after its parent."""

    def is_valid(self, processes: Container[int], stack_count: int) -> bool:
        series = [own for h in self.holders for own in (h.bytes, h.resident_bytes)]
        series += [own for h in self.holders for t in h.types for own in (t.objects, t.bytes)]
        return (
            self.process in processes
            and {len(self.parts), *map(len, series)} == {len(self.times_ns)}
            and self.times_ns == sorted(set(self.times_ns))
            and all(0 <= (n or 0) < 2**63 for n in itertools.chain(self.times_ns, *series))
        )


class HolderSite(msgspec.Struct, array_like=True):
    stack: int
    """An index of `stacks`."""
    path: str
    """Of the deepest holder of the sampled objects."""
    type: str | None
    samples: int
    weight: float
    """In proportion to the bytes that the samples stand for."""
    stored: bool = False
    """The stack put the objects into the holder. It may not have allocated them."""
    largest: int = 0
    """The size of the largest sample, if that is known."""


class HolderSites(Fact):
    """Stacks whose objects were found under a holder. The key ends in the collector's name."""

    kind = "memory.sites"
    process: int
    sites: list[HolderSite]
    stacks: list[int] = msgspec.field(default_factory=list)
    by_address: bool = False
    """The samples were found by their addresses, which other objects may have taken since."""

    def is_valid(self, processes: Container[int], stack_count: int) -> bool:
        return (
            self.process in processes
            and all(0 <= stack < stack_count for stack in self.stacks)
            and all(0 <= site.stack < len(self.stacks) for site in self.sites)
        )
