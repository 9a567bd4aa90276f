"""What each kind of object points to, as the collector's `gc_mark_children` has it."""

from collections.abc import Callable
from functools import cache

import numpy as np

from ebpfprof.common.arrays import I64, Bools, ranges
from ebpfprof.runtimes.ruby.heap.classes import Classes
from ebpfprof.runtimes.ruby.heap.edges import Edges, Row
from ebpfprof.runtimes.ruby.heap.frames import block_parts, outer_environments
from ebpfprof.runtimes.ruby.heap.layout import (
    SHAPE_SHIFT,
    SMALLEST_SLOT,
    TOO_COMPLEX,
    USER1,
    USER2,
    USER3,
    Imemo,
    Kind,
)
from ebpfprof.runtimes.ruby.heap.machine import Machine
from ebpfprof.runtimes.ruby.heap.pages import Slots
from ebpfprof.runtimes.ruby.heap.reading import TABLE_BUFFERS, TABLE_WORDS, entry_ranges, low_half

# In bytes, from the headers ruby/io.h and ruby/onigmo.h.
_IO_BUFFERS = [48, 68, 136]
_REGEXP_BUFFERS, _REGEXP_NAMES = [0, 64, 136, 408, 416], 88
_LONGEST_SMALL_HASH = 8
_MOST_SHAPES = 1 << 19


class References:
    def __init__(self, machine: Machine, classes: Classes, edges: Edges) -> None:
        self._machine, self._classes, self._edges = machine, classes, edges
        self._reader, self._layout = machine.reader, machine.layout
        self._wide = machine.layout.variable_width
        self._type_name = cache(lambda address: machine.memory.text(machine.memory.word(address)))
        self.deferred: list[I64] = []
        """Code and C structures. Their malloc blocks have stale words, and lead to everything."""
        self._by_kind: dict[int, Callable[[Slots], None]] = {
            Kind.OBJECT: self._objects,
            Kind.CLASS: self._modules,
            Kind.MODULE: self._modules,
            Kind.ICLASS: self._modules,
            Kind.FLOAT: lambda _: None,
            Kind.STRING: self._strings,
            Kind.REGEXP: self._regexps,
            Kind.ARRAY: self._arrays,
            Kind.HASH: self._hashes,
            Kind.STRUCT: self._structs,
            Kind.BIGNUM: self._bignums,
            Kind.FILE: self._files,
            Kind.DATA: self._data,
            Kind.IMEMO: self._imemos,
        }

    def add(self, slots: Slots) -> None:
        for kind in np.flatnonzero(np.bincount(slots.kinds)).tolist():
            own = slots[np.flatnonzero(slots.kinds == kind)]
            self._by_kind.get(kind, self._any_word)(own)
        classes, places = slots.classes
        if (anonymous := ~self._are_permanent(classes) & (classes != 0)).any():
            chosen = np.flatnonzero(anonymous[places])
            self._edges.add(slots.addresses[chosen], classes[places[chosen]])

    def add_generic_ivars(self) -> None:
        """Of the objects that have no room for instance variables, such as Strings and Threads."""
        memory, edges = self._machine.memory, self._edges
        _, owners, blocks = self._reader.entries(np.array([self._machine.generic_ivars]))
        edges.buffers(owners, blocks, "instance variables")
        heads, complex_ = memory.gather(blocks), self._too_complex(memory.gather(owners))
        edges.later(Row.VALUE, owners[~complex_], blocks[~complex_] + 8, low_half(heads[~complex_]))
        self._tables_at(owners[complex_], heads[complex_], "instance variables")

    def storage(self, slots: Slots) -> I64:
        """Where each Array or large Hash keeps its elements, which changes when it grows."""
        found: I64 = slots.word(4) * ((slots.kinds == Kind.ARRAY) & ~slots.has(USER1))
        large = slots[hashes := (slots.kinds == Kind.HASH) & slots.has(USER3)]
        entries = TABLE_BUFFERS[-1]
        if self._wide:
            found[hashes] = large.word(3 + entries)
        else:
            found[hashes] = self._machine.memory.gather(large.word(2) + 8 * entries)
        return found

    def _any_word(self, slots: Slots, first: int = 2) -> None:
        self._inline(slots, first, slots.sizes // 8 - first)

    def _inline(self, slots: Slots, first: int, counts: I64, row: Row = Row.VALUE) -> None:
        if not len(slots):
            return
        counts = np.clip(counts, 0, (slots.sizes // 8 - first) // row)
        rows = slots.words[ranges(slots.at + first, counts * row)].reshape(-1, row)
        self._edges.rows(row, slots.addresses.repeat(counts), rows)

    def _buffer(self, slots: Slots, pointer: int, counts: I64, name: str) -> None:
        self._edges.buffers(slots.addresses, slots.word(pointer), name)
        self._edges.later(Row.VALUE, slots.addresses, slots.word(pointer), counts)

    def _tables(self, owners: I64, tables: I64, name: str) -> None:
        """`tables` has the words of an st_table for each."""
        for pointer in TABLE_BUFFERS:
            self._edges.buffers(owners, tables[:, pointer], name)
        self._edges.later(Row.ENTRY, owners, *entry_ranges(tables))

    def _tables_at(self, owners: I64, addresses: I64, name: str) -> None:
        if len(owners):
            self._edges.buffers(owners, addresses, name)
            self._tables(owners, self._reader.structs(addresses, TABLE_WORDS), name)

    def _too_complex(self, flags: I64) -> Bools:
        found: Bools = (flags >> SHAPE_SHIFT == TOO_COMPLEX) & self._wide
        return found

    def _are_permanent(self, classes: I64) -> Bools:
        permanent = self._classes.permanent
        found: Bools = permanent[permanent.searchsorted(classes, "right") - 1] == classes
        return found

    def _objects(self, slots: Slots) -> None:
        complex_, embedded = self._too_complex(slots.flags), slots.has(USER1)
        if self._wide:
            shapes = slots.flags >> SHAPE_SHIFT & _MOST_SHAPES - 1
            distinct = np.unique(shapes)
            counts = self._machine.memory.gather(self._machine.shapes + 40 * distinct + 16)
            counts = counts[distinct.searchsorted(shapes)]
        else:
            counts = np.where(embedded, SMALLEST_SLOT // 8 - 2, slots.word(2))
        counts, name = low_half(counts), "instance variables"
        inside, outside = embedded & ~complex_, ~embedded & ~complex_
        self._inline(slots[inside], 2, counts[inside])
        self._buffer(slots[outside], 2 if self._wide else 3, counts[outside], name)
        self._tables_at(slots.addresses[complex_], slots.word(2)[complex_], name)

    def _modules(self, slots: Slots) -> None:
        """What a class with a name points to is the interpreter's, or has a name of its own."""
        extensions = self._classes.extensions(slots.addresses)
        # The lists of subclasses are weak.
        links = self._reader.structs(extensions + 8 * self._layout.subclass_links, 3)
        self._edges.buffers(slots.addresses.repeat(3), links.reshape(-1), None)
        anonymous = slots[~self._are_permanent(slots.addresses)]
        self._any_word(anonymous, first=1)
        self.deferred.append(anonymous.addresses)

    def _strings(self, slots: Slots) -> None:
        outside = slots[slots.has(USER1)]
        shared = outside.has(self._layout.shared_string)
        self._edges.add(outside.addresses[shared], outside.word(4)[shared])
        self._edges.buffers(outside.addresses[~shared], outside.word(3)[~shared], "String buffer")

    def _arrays(self, slots: Slots) -> None:
        embedded = slots.has(USER1)
        inside, outside = slots[embedded], slots[~embedded]
        self._inline(inside, 2, inside.flags >> 15 & self._layout.array_length_mask)
        shared = outside.has(self._layout.shared_array)
        self._edges.add(outside.addresses[shared], outside.word(3)[shared])
        own = outside[~shared]
        self._buffer(own, 4, own.word(2), "Array buffer")

    def _hashes(self, slots: Slots) -> None:
        edges, large, name = self._edges, slots[slots.has(USER3)], "Hash table"
        small = slots[~slots.has(USER3)]
        bounds = np.minimum(small.flags >> 20 & 0xF, _LONGEST_SMALL_HASH)
        edges.add(slots.addresses, slots.word(2 if self._wide else 3))
        if self._wide:
            self._inline(small, 4, bounds, Row.PAIR)
            tables = large.words[large.at[:, None] + 3 + np.arange(TABLE_WORDS)]
            self._tables(large.addresses, tables, name)
        else:
            edges.buffers(small.addresses, small.word(2), name)
            edges.later(Row.PAIR, small.addresses, small.word(2), bounds)
            self._tables_at(large.addresses, large.word(2), name)

    def _structs(self, slots: Slots) -> None:
        counts = slots.flags >> 13 & self._layout.struct_length_mask
        self._inline(slots, 2, counts)
        outside = slots[counts == 0]
        self._buffer(outside, 3, outside.word(2), "Struct members")

    def _bignums(self, slots: Slots) -> None:
        outside = slots[~slots.has(USER2)]
        self._edges.buffers(outside.addresses, outside.word(3), "Integer digits")

    def _files(self, slots: Slots) -> None:
        self._edges.add(slots.addresses, slots.word(2))
        self._members(slots, _IO_BUFFERS, "IO buffer")

    def _regexps(self, slots: Slots) -> None:
        edges, name = self._edges, "Regexp program"
        edges.add(slots.addresses, slots.word(3))
        edges.add(slots.addresses, self._machine.memory.gather(slots.word(2) + _REGEXP_NAMES))
        edges.buffers(slots.addresses, slots.word(2), name)
        self._members(slots, _REGEXP_BUFFERS, name)

    def _members(self, slots: Slots, offsets: list[int], name: str) -> None:
        """The buffers of the structure that each object points to."""
        found = self._machine.memory.gather((slots.word(2)[:, None] + offsets).reshape(-1))
        self._edges.buffers(slots.addresses.repeat(len(offsets)), found, name)

    def _imemos(self, slots: Slots) -> None:
        kinds = slots.imemo_kinds
        # A cache points to what something else holds.
        caches = (kinds == Imemo.CALL_CACHE) | (kinds == Imemo.CONSTANT_CACHE)
        others = slots[~caches & (kinds != Imemo.ENV)]
        self._any_word(others, first=1)
        self.deferred.append(others.addresses)
        if len(envs := slots[kinds == Imemo.ENV]):
            self._buffer(envs, 3, low_half(envs.word(4)), "captured variables")
            self._edges.add(envs.addresses, envs.word(1))
            self._edges.add(envs.addresses, outer_environments(self._reader, envs.word(2)))

    def _data(self, slots: Slots) -> None:
        """Objects that wrap a C structure. An unknown one is searched for pointers, but last."""
        self._any_word(slots, first=4)
        typed = (slots.word(3) >= 1) & (slots.word(3) <= 3)
        embedded = typed & (slots.word(3) & 2 != 0)
        data, types = np.where(embedded, slots.addresses + 32, slots.word(4)), slots.word(2) * typed
        for address in np.unique(types).tolist():
            own, name = types == address, self._type_name(address)
            if name in ("proc", "binding", "weakmap", "weakkeymap"):
                self._known_data(name, slots.addresses[own], data[own])
            elif name not in ("queue", "sized_queue"):
                self.deferred.append(np.where(embedded, slots.addresses, data)[own])

    def _known_data(self, name: str, owners: I64, data: I64) -> None:
        edges = self._edges
        if name in ("proc", "binding"):
            for part in block_parts(self._reader, data):
                edges.add(owners, part)
        else:
            tables = self._reader.structs(data, 1 if self._wide else 2)
            self._weak_tables(owners.repeat(tables.shape[1]), tables.reshape(-1), name)

    def _weak_tables(self, owners: I64, tables: I64, kind: str) -> None:
        edges, name = self._edges, "weak table"
        buffers = self._reader.structs(tables, TABLE_WORDS)[:, TABLE_BUFFERS]
        edges.buffers(owners.repeat(2), buffers.reshape(-1), name)
        edges.add(owners, tables)
        which, keys, values = self._reader.entries(tables)
        edges.buffers(owners[which], keys, name)
        if kind == "weakkeymap":
            edges.add(owners[which], values)
        else:
            edges.buffers(owners[which], values, name)
