"""The objects of all of a process's heaps, in one table."""

import itertools
from collections.abc import Iterable, Sequence
from functools import cached_property, reduce
from operator import or_
from typing import Any

import numpy as np

from ebpfprof.common.arrays import I32, I64, Bools
from ebpfprof.worker.snapshot.heap import Heap
from ebpfprof.worker.snapshot.index import AddressIndex
from ebpfprof.worker.snapshot.spans import Spans

NOWHERE = -1
BATCH = 1 << 16
"""Work on this many objects at a time needs little memory, and stays in the CPU's cache."""


def union(spans: Sequence[Spans]) -> Spans:
    return reduce(or_, spans, Spans.of())


def slices(count: int) -> list[slice]:
    return [slice(start, start + BATCH) for start in range(0, count, BATCH)]


class Objects:
    """In the order of their addresses. An object is its index."""

    def __init__(self, heaps: Sequence[Heap]) -> None:
        self.heaps = heaps
        self.type_table = [each for heap in heaps for each in heap.type_table]
        counts = [len(heap.type_table) for heap in heaps]
        self.heap_of_type = np.repeat(np.arange(len(heaps), dtype=np.uint8), counts)
        self.spans = [heap.spans for heap in heaps]
        """Of each heap, after native blocks have gone to the managed heaps that lie in them."""
        kept = [self._hand_over(number) for number in range(len(heaps))]

        order = _merged_order([heap.addresses[own] for heap, own in zip(heaps, kept, strict=True)])

        def column(parts: Iterable[np.ndarray], dtype: Any = None) -> np.ndarray:
            chosen = [part[own] for part, own in zip(parts, kept, strict=True) if len(part)]
            most = max((int(part.max(initial=0)) for part in chosen), default=0)
            dtype = dtype or (np.int64 if most >> 32 else np.min_scalar_type(most))
            if len(chosen) == 1:
                return chosen[0].astype(dtype, copy=False)[order]
            return np.concatenate([np.zeros(0, dtype), *chosen], dtype=dtype, casting="unsafe")[
                order
            ]

        self.addresses: I64 = column((heap.addresses for heap in heaps), np.int64)
        self.sizes = column(heap.sizes for heap in heaps)
        self.scanned = column(map(_scanned, heaps))
        narrow = np.min_scalar_type(sum(counts))
        numbered = zip(heaps, itertools.accumulate([0, *counts]), strict=False)
        self.types = column(heap.types.astype(narrow) + narrow.type(n) for heap, n in numbered)
        self._interior = self.by_type([heap.interior for heap in heaps])

    def __len__(self) -> int:
        return len(self.addresses)

    def by_type(self, of_heaps: Sequence[bool]) -> Bools:
        """Turns a flag for each heap into one for each type."""
        return np.array(of_heaps, np.bool_)[self.heap_of_type]

    def heap_of(self, index: int) -> Heap:
        return self.heaps[int(self.heap_of_type[self.types[index]])]

    def find(self, pointers: I64) -> I32:
        """The object that each points to, or `NOWHERE`."""
        found = np.full(len(pointers), NOWHERE, np.int32)
        for part in slices(len(pointers) if len(self) else 0):
            nearest, offsets = self._nearest(pointers[part])
            hit = offsets == 0
            if not hit.all():
                inside = (offsets > 0) & (offsets < self.sizes[nearest])
                hit |= (
                    inside if self._interior.all() else inside & self._interior[self.types[nearest]]
                )
            np.copyto(found[part], nearest, "unsafe", hit)
        return found

    def around(self, slots: I64) -> I32:
        """The object in whose searched part each lies, or `NOWHERE`."""
        if not len(self):
            return np.full(len(slots), NOWHERE, np.int32)
        nearest, offsets = self._nearest(slots)
        own = (offsets >= 0) & (offsets < self.scanned[nearest])
        return np.where(own, nearest, NOWHERE).astype(np.int32)

    def _nearest(self, pointers: I64) -> tuple[I64, I64]:
        """The object that each may point into, and the offset, which may be negative."""
        nearest = self._index.nearest(pointers := np.asarray(pointers, np.int64))
        return nearest, pointers - self.addresses[nearest]

    @cached_property
    def _index(self) -> AddressIndex:
        return AddressIndex(self.addresses)

    def _hand_over(self, number: int) -> Bools | slice:
        """Gives the blocks of a native heap that hold managed objects away. Returns the rest."""
        heap, kept = self.heaps[number], None
        for other, owner in enumerate(self.heaps):
            if owner.managed and not heap.managed and len(owner.spans & heap.spans):
                taken = taken_by(owner.spans, heap.addresses, heap.sizes)
                kept = ~taken if kept is None else kept & ~taken
                starts = heap.addresses[taken]
                self.spans[other] |= Spans(starts, starts + heap.sizes[taken])
                self.spans[number] -= self.spans[other]
        return slice(None) if kept is None else kept


def block_ends(addresses: I64, sizes: np.ndarray) -> I64:
    """No further than they reach. A size includes the header, which lies before the address."""
    ends: I64 = addresses + np.maximum(sizes.astype(np.int64) - 16, 1)
    return ends


def taken_by(spans: Spans, addresses: I64, sizes: np.ndarray) -> Bools:
    """Which native blocks overlap the spans."""
    taken = np.zeros(len(addresses), np.bool_)
    for part in slices(len(addresses) if len(spans) else 0):
        starts = addresses[part]
        taken[part] = spans.covered(starts, block_ends(starts, sizes[part])) > 0
    return taken


def _scanned(heap: Heap) -> np.ndarray:
    return np.zeros(len(heap.addresses), np.uint8) if heap.scanned is None else heap.scanned


def _merged_order(parts: list[I64]) -> I32 | slice:
    """Sorts the parts, each of which is in order, once they lie in a row."""
    parts = [part for part in parts if len(part)]
    if all(before[-1] < after[0] for before, after in itertools.pairwise(parts)):
        return slice(None)
    return np.concatenate(parts).argsort(kind="stable").astype(np.int32)
