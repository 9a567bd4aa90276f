"""The malloc blocks whose contents the reader knows better than a search for pointers would.

A buffer's spare room holds stale words, and a weak table must hold nothing.
"""

from collections.abc import Sequence

import numpy as np

from ebpfprof.common.arrays import I64, Bools
from ebpfprof.common.snapshots import Role
from ebpfprof.worker.snapshot.heap import Heap, ObjectType


class Blocks:
    def __init__(self, native: Sequence[Heap]) -> None:
        self._heaps = [heap for heap in native if len(heap.addresses)]
        self._tables = [list(heap.type_table) for heap in self._heaps]
        self._numbers: dict[tuple[int, str], int] = {}
        for heap, table in zip(self._heaps, self._tables, strict=True):
            heap.type_table = table
            heap.types = heap.types.astype(np.promote_types(heap.types.dtype, np.uint16))
            heap.scanned = None if heap.scanned is None else heap.scanned.copy()

    def claim(self, addresses: I64, name: str | None = None) -> Bools:
        """Keeps the blocks at these addresses from being searched, and may give them a type.

        Returns which are known. One that is newer than the native heap's list may lie inside a
        block that has been freed, and must not hold that.
        """
        known, order = np.zeros(len(addresses), np.bool_), addresses.argsort()
        addresses = addresses[order]
        for number, heap in enumerate(self._heaps):
            found = heap.addresses.searchsorted(addresses, "right") - 1
            exact = heap.addresses[found] == addresses
            known[order[exact]], found = True, found[exact]
            if heap.scanned is not None:
                heap.scanned[found] = 0
            if name and len(found):
                heap.types[found] = self._type(number, name)
        return known

    def _type(self, heap: int, name: str) -> int:
        if (heap, name) not in self._numbers:
            self._numbers[heap, name] = len(self._tables[heap])
            self._tables[heap].append(ObjectType(name, Role.PLUMBING))
        return self._numbers[heap, name]
