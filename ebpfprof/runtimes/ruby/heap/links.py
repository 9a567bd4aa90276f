"""Says how one object holds another. A field is read again, to find its name."""

from functools import cache

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.runtimes.ruby.heap.classes import Classes
from ebpfprof.runtimes.ruby.heap.frames import block_parts, local_name, locals_in
from ebpfprof.runtimes.ruby.heap.layout import (
    HAS_GENERIC_IVARS,
    IMEMO_SHIFT,
    KIND_MASK,
    SHAPE_SHIFT,
    TOO_COMPLEX,
    USER1,
    Imemo,
    Kind,
)
from ebpfprof.runtimes.ruby.heap.machine import Machine
from ebpfprof.runtimes.ruby.heap.reading import one
from ebpfprof.runtimes.ruby.heap.symbols import SCOPE_BITS
from ebpfprof.worker.snapshot.heap import ELEMENT, INNER

_CONTAINERS = (Kind.ARRAY, Kind.HASH, Kind.STRING, Kind.DATA, Kind.IMEMO)
_BLOCKS = ("proc", "binding")
_MOST_FIELDS = 1 << 12
_MOST_ANCESTORS = 64


class Links:
    def __init__(self, machine: Machine, classes: Classes) -> None:
        self._machine, self._classes = machine, classes
        self._memory, self._symbols = machine.memory, machine.symbols
        self._generic_ivars = cache(self._read_generic_ivars)
        self._ivar_places = cache(self._read_ivar_places)

    def link(self, parent: int, child: int) -> str | None:
        if not self._machine.pages.are_slots(one(child))[0]:
            return INNER
        flags = self._memory.word(parent)
        kind = flags & KIND_MASK
        if name := self._field(parent, flags, child):
            return f".{name}"
        if kind not in _CONTAINERS:
            return None
        shared = not flags & USER1 and flags & self._machine.layout.shared_array
        return ELEMENT if kind == Kind.HASH or (kind == Kind.ARRAY and not shared) else INNER

    def _field(self, parent: int, flags: int, child: int) -> str | None:
        kind, memory = flags & KIND_MASK, self._memory
        if kind == Kind.IMEMO:
            return self._local(parent, child) if flags >> IMEMO_SHIFT & 0xF == Imemo.ENV else None
        if kind in (Kind.CLASS, Kind.MODULE):
            variables = self._classes.variables(one(parent))
            return self._named(variables.serials[variables.values == child])
        if kind == Kind.OBJECT:
            pointer = memory.word(parent + (16 if self._machine.layout.variable_width else 24))
            values = parent + 16 if flags & USER1 else pointer
            return self._ivar(parent, flags, values, pointer, child)
        if flags & HAS_GENERIC_IVARS:
            owners, blocks = self._generic_ivars()
            for block in blocks[owners == parent].tolist():
                if name := self._ivar(parent, flags, block + 8, memory.word(block), child):
                    return name
        if kind == Kind.STRUCT:
            return self._member(parent, flags, child)
        if kind == Kind.DATA and memory.text(memory.word(memory.word(parent + 16))) in _BLOCKS:
            receiver, _ = block_parts(self._machine.reader, one(memory.word(parent + 32)))
            return "self" if receiver[0] == child else None
        return None

    def _ivar(self, owner: int, flags: int, values: int, table: int, child: int) -> str | None:
        """The values are in an array, unless the object's shape says that they are in a table."""
        machine = self._machine
        if not machine.layout.variable_width:
            serials, places = self._ivar_places(self._real_class(owner))
            found = self._memory.array(values, places.max(initial=0) + 1, np.int64)
            return self._named(serials[found[places] == child])
        if flags >> SHAPE_SHIFT == TOO_COMPLEX:
            _, keys, found = machine.reader.entries(one(table))
            return self._named(keys[found == child] >> SCOPE_BITS)
        serials = self._classes.shape_ivars(flags >> SHAPE_SHIFT)
        return self._named(serials[self._memory.array(values, len(serials), np.int64) == child])

    def _read_ivar_places(self, of: int) -> tuple[I64, I64]:
        """Before shapes, a class had a table of its instances' variables."""
        table = self._memory.word(self._memory.word(of + 24))
        _, keys, entries = self._machine.reader.entries(one(table))
        places = self._memory.gather(entries, np.uint32).astype(np.int64)
        return keys[places < _MOST_FIELDS] >> SCOPE_BITS, places[places < _MOST_FIELDS]

    def _named(self, serials: I64) -> str | None:
        return self._symbols.numbered(int(serials[0])) if len(serials) else None

    def _local(self, environment: int, child: int) -> str | None:
        code, pointer = self._memory.unpack("2q", environment + 8)
        _, found = locals_in(self._machine, one(code), one(pointer))
        places = found.places[found.values == child].tolist()
        return local_name(self._machine, code, places[0]) if places else None

    def _member(self, struct: int, flags: int, child: int) -> str | None:
        """The names are in a hidden variable of the class that `Struct.new` made."""
        memory = self._memory
        count, values = flags >> 13 & self._machine.layout.struct_length_mask, struct + 16
        if not count:
            count, values = memory.unpack("2q", struct + 16)
        found = memory.array(values, min(max(count, 0), _MOST_FIELDS), np.int64) == child
        owner = memory.word(struct + 8)
        for _ in range(_MOST_ANCESTORS if found.any() else 0):
            _, serials, variables = self._classes.variables(one(owner))
            for serial, members in zip(serials.tolist(), variables.tolist(), strict=True):
                if self._symbols.numbered(serial) == "__members__":
                    symbol = self._symbols.element(members, int(found.argmax()))
                    return self._symbols.of_symbol(symbol)
            if not (owner := memory.word(owner + 16)):
                break
        return None

    def _real_class(self, of: int) -> int:
        found = self._memory.word(of + 8)
        for _ in range(_MOST_ANCESTORS):
            flags = self._memory.word(found)
            if flags & KIND_MASK != Kind.ICLASS and not flags & self._machine.layout.singleton:
                break
            found = self._memory.word(found + 16)
        return found

    def _read_generic_ivars(self) -> tuple[I64, I64]:
        return self._machine.reader.entries(one(self._machine.generic_ivars))[1:]
