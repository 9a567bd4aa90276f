"""Reads all objects and their edges while the program runs on.

What lies near the roots is read first and from the top down, each object soon after its parent. So
a container that is replaced meanwhile, or a list that gets a new head, keeps its holder.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.runtimes.ruby.heap.blocks import Blocks
from ebpfprof.runtimes.ruby.heap.classes import Classes
from ebpfprof.runtimes.ruby.heap.edges import Edges, EdgeStore
from ebpfprof.runtimes.ruby.heap.machine import Machine
from ebpfprof.runtimes.ruby.heap.pages import Slots
from ebpfprof.runtimes.ruby.heap.reading import NOTHING
from ebpfprof.runtimes.ruby.heap.references import References
from ebpfprof.runtimes.ruby.heap.types import Types
from ebpfprof.worker.snapshot.heap import Roots

_TRIES = 3
_TOP_DEPTH = 12
_TOP_OBJECTS = 1 << 14
_MOST_BRANCHES = 64


class Walk:
    def __init__(self, machine: Machine, classes: Classes, blocks: Blocks) -> None:
        self._pages, self._edges = machine.pages, Edges(machine, blocks)
        self.references = References(machine, classes, self._edges)
        self.types = Types(machine, classes)
        self.found = EdgeStore()
        self._parts = [(NOTHING, NOTHING.astype(np.uint16), NOTHING.astype(np.uint16))]

    def from_roots(self, roots: Sequence[Roots]) -> None:
        level, seen = np.concatenate([each.objects for each in roots]), NOTHING
        for _ in range(_TOP_DEPTH):
            level = np.setdiff1d(level, seen)[: _TOP_OBJECTS - len(seen)]
            if not len(level):
                break
            seen = np.append(seen, level)
            batches = [
                each for slots in self._pages.objects_at(level) for each in self._settle(slots)
            ]
            self.found.extend(batches)
            level = np.concatenate([NOTHING, *(_of_small(*batch) for batch in batches)])
            level = level[self._pages.are_slots(level)]

    def through_pages(self) -> tuple[I64, np.ndarray, np.ndarray]:
        """The addresses, sizes and types of all objects."""
        addresses, sizes, types = self._take_parts()
        order = addresses.argsort()
        top = addresses[order], sizes[order], types[order]
        for slots in self._pages.objects():
            if len(slots):
                borders = top[0].searchsorted([slots.addresses[0], slots.addresses[-1] + 1])
                done = top[0][slice(*borders)]
                places = slots.addresses.searchsorted(done)
                own = np.delete(np.arange(len(slots)), places[slots.addresses[places] == done])
                self.references.add(slots := slots[own] if len(done) else slots)
                self._note(slots)
                self.found.extend(self._edges.take(finish=False))
        self.references.add_generic_ivars()
        self.found.extend(self._edges.take())
        rest = self._take_parts()
        places = rest[0].searchsorted(top[0])
        addresses, sizes, types = (np.insert(a, places, b) for a, b in zip(rest, top, strict=True))
        return addresses, sizes, types

    def _settle(self, slots: Slots) -> list[tuple[I64, I64]]:
        """The edges of these objects. Containers that move their elements are read again."""
        read, batches = [slots], list[tuple[I64, I64]]()
        for _ in range(_TRIES):
            if not read:
                break
            stored = [self.references.storage(each) for each in read]
            for each in read:
                self.references.add(each)
            batches += self._edges.take()
            owners = np.concatenate([each.addresses for each in read])
            read = list(self._moved(owners, np.concatenate(stored)))
        self._note(slots)
        return batches

    def _moved(self, owners: I64, stored: I64) -> Iterator[Slots]:
        order = np.flatnonzero(stored)
        order = order[owners[order].argsort()]
        for now in self._pages.objects_at(owners[order]):
            before = stored[order[owners[order].searchsorted(now.addresses)]]
            if len(moved := now[self.references.storage(now) != before]):
                yield moved

    def _note(self, slots: Slots) -> None:
        types = self.types.of(slots).astype(np.uint16)
        self._parts.append((slots.addresses, slots.sizes.astype(np.uint16), types))

    def _take_parts(self) -> tuple[np.ndarray, ...]:
        parts, self._parts = self._parts, self._parts[:1]
        return tuple(map(np.concatenate, zip(*parts, strict=True)))


def _of_small(parents: I64, children: I64) -> I64:
    """The children, but for those of large containers. A parent's edges are next to each other."""
    starts = np.flatnonzero(np.diff(parents, prepend=0))
    counts = np.diff(starts, append=len(parents))
    return children[(counts <= _MOST_BRANCHES).repeat(counts)]
