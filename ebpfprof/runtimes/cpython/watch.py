"""The words that show CPython making an object, or a container taking one.

Optimized builds inline their allocators and reuse objects from free lists, so no function sees
every birth. The allocators' data does. The layouts are those of Objects/obmalloc.c,
Include/internal/pycore_dict.h and Modules/_collectionsmodule.c.
"""

from collections.abc import Iterator

import numpy as np

from ebpfprof.common.watchpoints import Container, Tag, Tail, Trigger, Watchpoint
from ebpfprof.runtimes.cpython.heap import PythonHeap
from ebpfprof.runtimes.cpython.heap.layout import DICT_KEYS, LENGTH, LIST_ITEMS
from ebpfprof.runtimes.cpython.heap.types import Kind, Type
from ebpfprof.runtimes.cpython.offsets import FREE_LISTS
from ebpfprof.worker.snapshot.heap import Heap
from ebpfprof.worker.snapshot.inquiries import only_table
from ebpfprof.worker.snapshot.target import Module, Target

_SET_LENGTH = 24
_BASIC_SIZE, _FLAGS = 32, 168
_IMMUTABLE, _HEAP_TYPE = 1 << 8, 1 << 9
_RIGHT_BLOCK, _RIGHT_INDEX, _BLOCK_ITEMS, _MOST_BLOCKS = 32, 48, 64, 1024
_SECOND_ITEM = 16
"""Of a deque's block. The index of its last item is the count of those from the second on."""
_POOL_BYTES, _PREVIOUS_POOL, _NEXT_POOL, _ALIGNMENT = 1 << 14, 24, 16, 16
_CONSTRUCTOR_BYTES, _SHIFTS = 256, range(-2048, 2048, 8)
# These have no free list, and only their pool shows that one is made.
_POOLED_TYPES = {"str", "bytes", "PyMem block"}
# These have no free list, and their allocation reads the type's size.
_PLAIN_TYPES = {
    *("set", "frozenset", "bytearray", "function", "cell", "object", "types.SimpleNamespace"),
    *("collections.deque", "collections.OrderedDict", "collections.defaultdict"),
}


def watchable(target: Target, module: Module, heap: Heap) -> "PythonWatchable | None":
    return PythonWatchable(heap) if isinstance(heap, PythonHeap) else None


class PythonWatchable:
    def __init__(self, heap: PythonHeap) -> None:
        self._heap, self._python = heap, heap.python
        self._memory, self._minor = heap.python.memory, heap.python.minor

    def container(self, address: int) -> Container | None:
        if (kind := self._type_at(address)) is None:
            return None
        address += kind.header
        length_at, tail = address + LENGTH, None
        match kind.kind:
            case Kind.LIST:
                tail = Tail(address + LIST_ITEMS, length_at)
            case Kind.DICT:
                tail = self._dict_tail(address)
            case Kind.DEQUE:
                tail = Tail(address + _RIGHT_BLOCK, address + _RIGHT_INDEX, first=_SECOND_ITEM)
            case Kind.SET:
                length_at = address + _SET_LENGTH
            case _:
                return None
        return Container(self._memory.word(length_at), length_at, tail)

    def tables(self, tail: Tail) -> Iterator[tuple[int, int]]:
        table, count = only_table(self._memory, tail)
        if count > 0:
            yield table, count
        for _ in range(_MOST_BLOCKS if tail.first == _SECOND_ITEM else 0):
            if not (table := self._memory.word(table)):
                return
            yield table, _BLOCK_ITEMS - 1

    def watchpoints(self, examples: list[int]) -> list[Watchpoint]:
        kind = self._type_at(examples[0])
        if not (kind and (pools := next(filter(None, map(self._pools_of, examples)), 0))):
            return []
        if kind.name in _POOLED_TYPES or (kind.name == "int" and self._minor < 14):
            return [Watchpoint(Trigger.POOL, pools, pools)]
        by_type = Watchpoint(Trigger.POOL, kind.address + _BASIC_SIZE, pools)
        # A type of an extension may have a free list of its own.
        is_class = (
            self._memory.word(kind.address + _FLAGS) & (_HEAP_TYPE | _IMMUTABLE) == _HEAP_TYPE
        )
        if is_class or kind.name in _PLAIN_TYPES:
            return [by_type]
        free_list = self._free_list(kind.name) if kind.name in FREE_LISTS else None
        return [by_type, free_list] if free_list else []

    def header_bytes(self, address: int) -> int:
        kind = self._type_at(address)
        return kind.header if kind else 0

    def _free_list(self, name: str) -> Watchpoint | None:
        """None unless the type's constructor shows where it is. If reuse went unseen, an object
        would get the line of an earlier one."""
        count, items = FREE_LISTS[name][self._minor]
        constructor = self._python.module.address_of(f"Py{name.title()}_New") or 0
        code = self._memory.read(constructor, _CONSTRUCTOR_BYTES)
        numbers = set(np.ndarray(len(code) - 3, "<u4", code, strides=(1,)).tolist())
        shifts = [by for by in _SHIFTS if count + by in numbers and items + by in numbers]
        if len(shifts) != 1:
            return None
        base = self._python.state + shifts[0]
        if self._minor >= 14:
            return Watchpoint(Trigger.LINKED_LIST, base + items, base + items)
        return Watchpoint(Trigger.ARRAY, base + count, base + items)

    def _type_at(self, block: int) -> Type | None:
        index = int(self._heap.addresses.searchsorted(block))
        is_listed = self._heap.addresses[index : index + 1].tolist() == [block]
        return self._python.types.all[int(self._heap.types[index])] if is_listed else None

    def _dict_tail(self, address: int) -> Tail | None:
        """It holds until the table changes its size. A dict of split tables has none."""
        keys, values = self._memory.unpack("<2q", address + DICT_KEYS)
        if self._minor == 10:
            slots = self._memory.word(keys + 8)
            width = 1 if slots <= 0xFF else 2 if slots <= 0xFFFF else 4
            count, first, has_hashes = 32, 40 + slots * width, True
        else:
            log_index_bytes, kind = self._memory.unpack("<2B", keys + 9)
            count, first, has_hashes = 24, 32 + (1 << log_index_bytes), kind == 0
        if values or not 0 < first < 1 << 40:
            return None
        stride, tag = (24, Tag.HASH) if has_hashes else (16, Tag.STRING_HASH)
        return Tail(address + DICT_KEYS, count, True, first, stride, stride - 8, tag)

    def _pools_of(self, block: int) -> int:
        """The address of the head of the list of pools for the block's size, or 0.

        A pool fills up only while it is first on that list, and then keeps its link to the head.
        """
        pool = block - block % _POOL_BYTES
        before, size_class, last_offset = self._memory.unpack("<q4xI4xI", pool + _PREVIOUS_POOL)
        is_pool = last_offset == _POOL_BYTES - (size_class + 1) * _ALIGNMENT
        is_first = self._python.module.spans.holds(np.array(before))
        return int(before) + _NEXT_POOL if is_pool and is_first else 0
