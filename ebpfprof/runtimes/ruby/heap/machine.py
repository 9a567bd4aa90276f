"""Finds the interpreter's own variables by what they point to, since few builds name them."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.runtimes.ruby.heap.layout import HAS_GENERIC_IVARS, Layout
from ebpfprof.runtimes.ruby.heap.pages import Pages, bodies_of, page_list
from ebpfprof.runtimes.ruby.heap.reading import TABLE_WORDS, Reader, entry_ranges, low_half, one
from ebpfprof.runtimes.ruby.heap.symbols import SCOPE_BITS, Symbols
from ebpfprof.worker.snapshot.heap import Unreadable
from ebpfprof.worker.snapshot.spans import Spans
from ebpfprof.worker.snapshot.target import Module, Target

_VM_MAIN_THREAD, _THREAD_VM = 40, 32
_SEARCHED_VM_WORDS = 256
_MOST_CANDIDATES = 256
_ARENA, _ARENA_BYTES, _ARENA_BLOCK = 7, 32 << 20, 32 << 10
_NO_PARENT = 0xFFFFFFFF
_LEAST_GLOBALS, _MOST_GLOBALS = 16, 1 << 20


class Machine:
    """One running interpreter."""

    def __init__(self, target: Target, module: Module, layout: Layout) -> None:
        self._module, self.kept = module, target.kept
        self.layout, self.memory = layout, target.memory
        self.reader = Reader(target.memory)
        self.vm = self.memory.word(self._require("its VM", self._find_vm))
        self.objspace_member = self._require("its pages of objects", self._find_objspace)
        self.objspace = self.memory.word(self.objspace_member)
        self.pages = Pages(self.reader, layout, self.objspace)
        if not len(self.pages):
            raise Unreadable("the list of its pages is damaged")
        self.symbol_table = self._require("its symbols", self._find_symbols)
        self.symbols = Symbols(self.memory, layout, self.symbol_table)
        self.globals = self.memory.word(self._require("its globals", self._find_globals))
        self.generic_ivars = self.memory.word(self._variable("ivars", self._find_generic_ivars))
        """The table of the instance variables of built-in types. Zero if it is empty."""
        self.shapes = 0
        if layout.variable_width:
            tree = self.memory.word(self._require("its shapes", self._find_shapes))
            self.shapes = self.memory.word(tree)
        self.object_class = self.memory.word(module.address_of("rb_cObject") or 0)

    def transient_heap(self) -> tuple[Spans, int]:
        """The arena from which Ruby 3.1 gives young objects their buffers, and its list of the
        objects that have to leave it."""
        if self.layout.variable_width or not (at := self._variable("arena", self._find_arena)):
            return Spans.of(), 0
        promoted, _, arena = self.memory.unpack("3q", at + 8 * (_ARENA - 2))
        return Spans.of([(arena, arena + _ARENA_BYTES)]), promoted

    def _variable(self, name: str, find: Callable[[], int]) -> int:
        key = (__name__, self._module.bias, name)
        address: int = self.kept.get(key) or find()
        self.kept[key] = address
        return address

    def _require(self, name: str, find: Callable[[], int]) -> int:
        if not (address := self._variable(name, find)):
            raise Unreadable(f"the search for {name} found nothing")
        return address

    @cached_property
    def _data(self) -> tuple[I64, I64]:
        """The addresses and the values of the words in the binary's variables."""
        writable = Spans.of(region[:2] for region in self.memory.regions if region.writable)
        pieces = list(self.memory.pieces(writable & self._module.spans))
        addresses = [start + 8 * np.arange(len(words)) for start, words in pieces]
        return np.concatenate(addresses), np.concatenate([words for _, words in pieces])

    def _find_vm(self) -> int:
        addresses, words = self._data
        threads = self.memory.gather(words + _VM_MAIN_THREAD)
        own = (self.memory.gather(threads + _THREAD_VM) == words) & (words > 0)
        return _first(addresses[own], lambda at: bool(self._objspace_in(self.memory.word(at))))

    def _find_objspace(self) -> int:
        return self._objspace_in(self.vm)

    def _objspace_in(self, vm: int) -> int:
        """Its place in rb_vm_t differs between the releases of one series."""

        def has_pages(member: int) -> bool:
            address, count = page_list(self.memory, self.layout, self.memory.word(member))
            listed = self.memory.array(address, min(max(count, 0), 8), np.int64)
            bodies = bodies_of(self.reader.structs(listed, 5), self.layout)
            return bool(((self.memory.gather(bodies) == listed) & (listed > 0)).any())

        return _first(vm + 8 * np.arange(_SEARCHED_VM_WORDS), has_pages)

    def _find_symbols(self) -> int:
        """The last ID, a table and two objects. An operator's ID is its character."""
        addresses, words = self._data
        slots = self.pages.are_slots(words)
        shaped = ~slots[:-3] & ~slots[1:-2] & slots[2:-1] & slots[3:] & (words[1:-2] > 0)
        return _first(
            addresses[:-3][shaped],
            lambda at: Symbols(self.memory, self.layout, at).name(ord("+")) == "+",
        )

    def _find_globals(self) -> int:
        addresses, words = self._data
        heads = self.memory.gather(words, ("<i4", (3,)))
        capacity, count, used = heads.T
        shaped = (capacity & (capacity - 1) == 0) & (capacity <= _MOST_GLOBALS)
        shaped &= (count >= _LEAST_GLOBALS) & (count <= used) & (used <= capacity)

        def has_globals(at: int) -> bool:
            _, serials, entries = self.reader.items(one(self.memory.word(at)))
            own = serials[self.memory.gather(entries + 8) >> SCOPE_BITS == serials]
            names = map(self.symbols.numbered, own[:_LEAST_GLOBALS].tolist())
            return sum((name or "").startswith("$") for name in names) == _LEAST_GLOBALS

        return _first(addresses[shaped], has_globals)

    def _find_generic_ivars(self) -> int:
        """The only table whose keys all have such variables and whose values are no objects."""
        addresses, words = self._data
        tables = self.reader.structs(words, TABLE_WORDS)
        counts = entry_ranges(tables)[1]
        shaped = self._module.spans.holds(tables[:, 1]) & (tables[:, 2] > 0)

        def has_ivars(at: int) -> bool:
            _, keys, values = self.reader.entries(one(self.memory.word(at)))
            keys, values = keys[:_MOST_CANDIDATES], values[:_MOST_CANDIDATES]
            own = self.pages.are_slots(keys) & ~self.pages.are_slots(values) & (values % 8 == 0)
            own &= self.memory.gather(keys) & HAS_GENERIC_IVARS != 0
            return 2 * int(own.sum()) > len(keys)

        return _first(addresses[shaped & (tables[:, 2] <= counts)], has_ivars)

    def _find_arena(self) -> int:
        """Its structure starts with the block in use, and has the count of all after the arena."""
        addresses, words = self._data
        block, arena, count = words[: -_ARENA - 1], words[_ARENA:-1], low_half(words[_ARENA + 1 :])
        shaped = (arena > 0) & ((arena | block) % _ARENA_BLOCK == 0) & (block >= arena)
        shaped &= (block < arena + _ARENA_BLOCK * count) & (_ARENA_BLOCK * count <= _ARENA_BYTES)
        return _first(addresses[: -_ARENA - 1][shaped], bool)

    def _find_shapes(self) -> int:
        """The tree starts with its list and its root, which is the first on the list."""
        addresses, words = self._data
        shapes, root = self.reader.structs(words, 2).T
        parents = low_half(self.memory.gather(root + 24) >> 32)
        return _first(addresses[(shapes == root) & (parents == _NO_PARENT)], bool)


def _first(addresses: I64, fits: Callable[[int], bool]) -> int:
    return next(filter(fits, addresses[:_MOST_CANDIDATES].tolist()), 0)
