"""The objects of all of a process's heaps, in one table."""

from collections.abc import Sequence
from functools import reduce
from operator import or_

import numpy as np

from ebpfprof.common.arrays import I32, I64, Bools
from ebpfprof.worker.snapshot.heap import Heap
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

        def column(parts: Sequence[np.ndarray]) -> np.ndarray:
            chosen = [part[own] for part, own in zip(parts, kept, strict=True)]
            narrow = np.min_scalar_type(max((int(p.max(initial=0)) for p in chosen), default=0))
            dtype = np.int64 if narrow.itemsize == 8 else narrow
            return np.concatenate([np.zeros(0, dtype), *chosen], dtype=dtype, casting="unsafe")

        addresses = column([heap.addresses for heap in heaps]).astype(np.int64, copy=False)
        in_order = bool((addresses[1:] > addresses[:-1]).all())
        order = slice(None) if in_order else addresses.argsort(kind="stable")
        self.addresses: I64 = addresses[order]
        self.sizes = column([heap.sizes for heap in heaps])[order]
        self.scanned = column([_scanned(heap) for heap in heaps])[order]
        firsts = np.cumsum([0, *counts]).tolist()
        numbered = zip(heaps, firsts, strict=False)
        self.types = column([heap.types.astype(np.int32) + n for heap, n in numbered])[order]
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
            # In order, each search starts where the last one ended, in memory that is cached.
            order = pointers[part].argsort()
            wanted = pointers[part][order]
            nearest = self.addresses.searchsorted(wanted, "right") - 1
            offsets = wanted - self.addresses[nearest]
            inside = (offsets > 0) & (offsets < self.sizes[nearest])
            hit = (offsets == 0) | (inside & self._interior[self.types[nearest]])
            found[part][order[hit]] = nearest[hit]
        return found

    def _hand_over(self, number: int) -> Bools | slice:
        """Gives the blocks of a native heap that hold managed objects away. Returns the rest."""
        heap, kept = self.heaps[number], None
        for other, owner in enumerate(self.heaps):
            if owner.managed and not heap.managed and len(owner.spans & heap.spans):
                ends = heap.addresses + heap.sizes
                # A size includes the header, which lies before the address.
                taken = owner.spans.covered(
                    heap.addresses, np.maximum(ends - 16, heap.addresses + 1)
                )
                kept = (taken == 0) if kept is None else kept & (taken == 0)
                self.spans[other] |= Spans(heap.addresses[taken > 0], ends[taken > 0])
                self.spans[number] -= self.spans[other]
        return slice(None) if kept is None else kept


def _scanned(heap: Heap) -> np.ndarray:
    return np.zeros(len(heap.addresses), np.uint8) if heap.scanned is None else heap.scanned
