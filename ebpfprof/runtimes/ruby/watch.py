"""The words that show CRuby making an object, or a container taking one.

The layouts are those of gc.c, ractor_core.h, internal/class.h, internal/hash.h and st.h.
"""

from typing import NamedTuple

from ebpfprof.common.watchpoints import Container, Tag, Tail, Trigger, Watchpoint
from ebpfprof.runtimes.ruby.heap import RubyHeap
from ebpfprof.runtimes.ruby.heap.layout import KIND_MASK, LAYOUTS, SMALLEST_SLOT, USER1, USER3, Kind
from ebpfprof.runtimes.ruby.heap.machine import Machine
from ebpfprof.worker.snapshot.heap import Heap
from ebpfprof.worker.snapshot.inquiries import only_table
from ebpfprof.worker.snapshot.target import Module, Target


class _Layout(NamedTuple):
    """Each is a chain of offsets. All but the last lead to a pointer that is followed."""

    table: tuple[int, ...]
    """From a Hash to its st_table."""
    allocator: tuple[int, ...]
    """From a class to the pointer to its allocating function."""
    free_list: tuple[int, ...]
    """From a Ractor to the head of its list of the smallest free slots."""
    late_position: bool = False


_LAYOUTS = {
    "3.1": _Layout((16, 0), (24, 96), (640,), late_position=True),
    "3.4": _Layout((24,), (128,), (512, 8)),
}
_MAIN_RACTOR = 32
_EMBEDDED_ARRAY, _HAS_TABLE = USER1, USER3
_CLASS, _LENGTH, _ITEMS = 8, 16, 32
_USED_ENTRIES, _ENTRIES = 40, 48
_SLOT_SIZES, _FREE_LIST_BYTES = [SMALLEST_SLOT << n for n in range(5)], 16


def watchable(target: Target, module: Module, heap: Heap) -> "RubyWatchable | None":
    series = heap.name.removeprefix("Ruby ").rpartition(".")[0]
    if not (isinstance(heap, RubyHeap) and series in _LAYOUTS):
        return None
    return RubyWatchable(Machine(target, module, LAYOUTS[series]), _LAYOUTS[series])


class RubyWatchable:
    def __init__(self, machine: Machine, layout: _Layout) -> None:
        self._memory, self._machine, self._layout = machine.memory, machine, layout

    def container(self, address: int) -> Container | None:
        flags = self._memory.word(address)
        if flags & (KIND_MASK | _EMBEDDED_ARRAY) == Kind.ARRAY:
            length_at, tail = address + _LENGTH, Tail(address + _ITEMS, address + _LENGTH)
        elif flags & (KIND_MASK | _HAS_TABLE) == Kind.HASH | _HAS_TABLE:
            table = self._follow(address, self._layout.table)
            length_at = table + _LENGTH
            tail = Tail(table + _ENTRIES, table + _USED_ENTRIES, stride=24, value=16, tag=Tag.HASH)
        else:
            return None
        return Container(self._memory.word(length_at), length_at, tail)

    def tables(self, tail: Tail) -> list[tuple[int, int]]:
        return [only_table(self._memory, tail)]

    def watchpoints(self, examples: list[int]) -> list[Watchpoint]:
        example, heap = examples[0], self._machine.layout
        ractor = self._memory.word(self._machine.vm + _MAIN_RACTOR)
        free_list = self._follow(ractor, self._layout.free_list)
        if heap.variable_width:
            page = self._memory.word(example - example % heap.page_bytes)
            if (size := self._memory.unpack("<H", page)[0]) not in _SLOT_SIZES:
                return []
            free_list += _SLOT_SIZES.index(size) * _FREE_LIST_BYTES
        if self._memory.word(example) & KIND_MASK not in (Kind.OBJECT, Kind.STRUCT):
            return [
                Watchpoint(Trigger.LINKED_LIST, free_list, free_list, self._layout.late_position)
            ]
        allocator = self._follow(self._memory.word(example + _CLASS), self._layout.allocator)
        return [Watchpoint(Trigger.NEXT_FREE, allocator, free_list)]

    def _follow(self, address: int, offsets: tuple[int, ...]) -> int:
        for offset in offsets[:-1]:
            address = self._memory.word(address + offset)
        return address + offsets[-1]
