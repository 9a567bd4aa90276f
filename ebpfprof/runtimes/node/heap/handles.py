"""The roots that an isolate keeps outside its heap.

No symbol describes these structures. They are found by the pointers that lead back from each to
its owner, as src/handles/global-handles.cc has them.
"""

from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.runtimes.node.heap.layout import is_pointer
from ebpfprof.runtimes.node.heap.pages import PAGE_BYTES
from ebpfprof.worker.snapshot.heap import Unreadable
from ebpfprof.worker.snapshot.memory import Memory

_LARGEST_ISOLATE = 1 << 17
_AFTER_HEAP = 1 << 14
"""How far from the start of its Heap an Isolate may reach."""
_NODE = np.dtype([("object", "i8"), ("index", "V3"), ("flags", "u1"), ("rest", "V20")])
_BLOCK = np.dtype([("nodes", _NODE, 256), ("next", "i8"), ("owner", "i8")])
_STATE_MASK, _STRONG = 3, 1
_MOST_BLOCKS = 1 << 14


class RuntimeRoots(NamedTuple):
    handles: I64
    """What native code holds on to."""
    table: I64
    """V8's own."""


class Handles:
    NO_ROOTS = RuntimeRoots(np.zeros(0, np.int64), np.zeros(0, np.int64))

    def __init__(self, memory: Memory, heap: int) -> None:
        self.heap = heap
        """The address of the isolate's Heap, which is a member of the Isolate."""
        self._memory = memory
        words = memory.array(heap, 256, np.int64)
        below = words[(words < heap) & (words > heap - _LARGEST_ISOLATE)]
        for self._isolate in np.unique(below).tolist():
            if found := self._find_blocks():
                self._first_block, self._owner = found
                return
        raise Unreadable("its global handles were not found")

    def read(self) -> RuntimeRoots:
        memory, found, seen = self._memory, [np.zeros(0, np.int64)], set[int]()
        address = memory.word(self._first_block)
        while address not in seen and len(seen) < _MOST_BLOCKS:
            seen.add(address)
            (block,) = np.frombuffer(memory.read(address, _BLOCK.itemsize), _BLOCK)
            if block["owner"] != self._owner:
                break
            nodes, address = block["nodes"], int(block["next"])
            found.append(nodes["object"][nodes["flags"] & _STATE_MASK == _STRONG])
        return RuntimeRoots(np.concatenate(found), self._table())

    def constants(self) -> tuple[int, int]:
        """The range of the read-only page that has `undefined` and most of V8's other roots."""
        pages, counts = np.unique(self._table() & -PAGE_BYTES, return_counts=True)
        for page in pages[(-counts).argsort()].tolist():
            if (region := self._memory.region_at(page)) and region.permissions[1:3] == "--":
                return page, min(region.end, page + PAGE_BYTES)
        raise Unreadable("its read-only space was not found")

    def _table(self) -> I64:
        words = self._memory.array(self._isolate, (self.heap - self._isolate) // 8, np.int64)
        return words[is_pointer(words)]

    def _find_blocks(self) -> tuple[int, int] | None:
        """The address of the pointer to the first block, and that of the GlobalHandles."""
        memory = self._memory
        members = np.unique(memory.array(self.heap, _AFTER_HEAP // 8, np.int64))
        for owner in members[memory.gather(members) == self._isolate].tolist():
            for space in memory.unpack("<3q", owner + 8):
                back, block = memory.unpack("<2q", space)
                if back == owner and memory.word(block + _BLOCK.itemsize - 8) == owner:
                    return space + 8, owner
        return None
