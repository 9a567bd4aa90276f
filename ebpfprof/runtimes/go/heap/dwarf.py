"""The types of package variables, and the local variables of functions, from Go's own DWARF.

Only single entries are read, and they are found by the bytes that Go's linker writes for them.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.runtimes.go.heap.program import Program
from ebpfprof.runtimes.go.heap.types import UNKNOWN, Field, Kind, Type, is_own, package_of
from ebpfprof.worker.elf.encoding import Cursor, Malformed
from ebpfprof.worker.elf.file import BadBinary, unless_corrupt

_MOST_BYTES = 64 << 20
_MOST_ENTRIES = 1 << 13
_MOST_RANGES = 512
_MOST_ATTRIBUTES = 32
_GLOBAL = re.compile(rb"\0\x09\x03(?<=\w...)(.{5})\0\0\0(.{4})\x01", re.DOTALL)
"""The end of a name, `DW_OP_addr`, the type, and `DW_AT_external`."""
_PARAMETER, _MEMBER, _POINTER, _TYPEDEF, _SUBPROGRAM, _VARIABLE = 5, 0x0D, 0x0F, 0x16, 0x2E, 0x34
_LOCATION, _NAME, _SIZE, _OFFSET, _TYPE = 0x02, 0x03, 0x0B, 0x38, 0x49
_GO_KIND, _GO_ELEMENT, _GO_DESCRIPTOR = 0x2900, 0x2902, 0x2904
_FIXED_FORMS = {0x01: 8, 0x05: 2, 0x06: 4, 0x07: 8, 0x0B: 1, 0x0C: 1, 0x10: 4, 0x17: 4}
_STRING, _BLOCK, _SIGNED, _UNSIGNED, _ADDRESS_INDEX = 0x08, 0x0A, 0x0D, 0x0F, 0x1B
_FROM_FRAME, _PIECE, _AT_FRAME, _REGISTERS = 0x91, 0x93, 0x9C, range(0x50, 0x70)
_SIZES = {Kind.INTERFACE: 16}


class _Entry(NamedTuple):
    tag: int
    has_children: bool
    values: dict[int, Any]
    end: int


class Local(NamedTuple):
    name: str
    type: Type
    places: dict[int, int]
    """By offset from the frame's canonical address: the offset of that word in the variable."""


class Dwarf:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._file = next(iter(program.binary.sources.dwarf), None)
        self._info = self._section(".debug_info")
        self._types: dict[int, Type] = {}
        self._locals: dict[str, list[Local]] = {}

    def type_of_global(self, address: int) -> Type:
        offset = self._globals.get(address - self._program.bias)
        return self._type(offset) if offset else UNKNOWN

    @cached_property
    def addresses(self) -> I64:
        """Of the package variables, in order."""
        return np.array(sorted(self._globals), np.int64) + self._program.bias

    def locals(self, function: str) -> list[Local]:
        """Those of its outermost block, with every place on the stack that is theirs alone."""
        if function not in self._locals:
            found = unless_corrupt(lambda: list(self._read_locals(function))) or []
            users = Counter(place for each in found for place in each.places)
            self._locals[function] = [
                each._replace(places={p: at for p, at in each.places.items() if users[p] == 1})
                for each in found
            ]
        return self._locals[function]

    def _section(self, name: str) -> bytes:
        found = unless_corrupt(self._file.section, name, _MOST_BYTES) if self._file else None
        return found.data if found else b""

    @cached_property
    def _globals(self) -> dict[int, int]:
        pairs = (match.groups() for match in _GLOBAL.finditer(self._info))
        return {int.from_bytes(a, "little"): int.from_bytes(t, "little") for a, t in pairs}

    @cached_property
    def _abbreviations(self) -> dict[int, tuple[int, bool, list[tuple[int, int]]]]:
        """All of Go's units share one table. Units of C may come before them."""
        first, unit = self._info.find(b"runtime.allgs\0"), Cursor(self._info)
        while (end := unit.integer(4) + unit.at) <= first:
            unit.at = end
        if unit.integer(2) >= 5:
            unit.take(2)
        table, found = Cursor(self._section(".debug_abbrev"), unit.integer(4)), {}
        while number := table.leb():
            tag, has_children = table.leb(), bool(table.integer(1))
            pairs = iter(lambda: (table.leb(), table.leb()), (0, 0))
            found[number] = tag, has_children, list(islice(pairs, _MOST_ATTRIBUTES))
        return found

    def _entry(self, offset: int) -> _Entry:
        data = Cursor(self._info, offset)
        if not (number := data.leb()):
            return _Entry(0, False, {}, data.at)
        if number not in self._abbreviations:
            raise Malformed
        tag, has_children, attributes = self._abbreviations[number]
        values = {name: _value(data, form) for name, form in attributes}
        return _Entry(tag, has_children, values, data.at)

    def _children(self, parent: _Entry) -> Iterator[_Entry]:
        depth, entry = int(parent.has_children), parent
        for _ in range(_MOST_ENTRIES):
            if not depth:
                return
            if (entry := self._entry(entry.end)).tag and depth == 1:
                yield entry
            depth += entry.has_children if entry.tag else -1

    def _type(self, offset: int) -> Type:
        if offset not in self._types:
            self._types[offset] = UNKNOWN
            with suppress(BadBinary, KeyError):
                self._types[offset] = self._read_type(self._entry(offset))
        return self._types[offset]

    def _read_type(self, entry: _Entry) -> Type:
        """The linker leaves out the descriptors that the program does not need."""
        values, descriptors = entry.values, self._program.descriptors
        if address := values.get(_GO_DESCRIPTOR):
            # Newer linkers give an offset, and older ones an address.
            for origin in (descriptors.start, self._program.bias):
                found = descriptors.at(origin + address)
                if found.name[-1:] == values[_NAME][-1:] and found.kind == Kind.of(
                    values[_GO_KIND]
                ):
                    return found
        if entry.tag == _TYPEDEF and _GO_KIND not in values:
            return self._type(values[_TYPE])
        kind = Kind.POINTER if entry.tag == _POINTER else Kind.of(values.get(_GO_KIND, 0))
        size, name = values.get(_SIZE, _SIZES.get(kind, 8)), values[_NAME]
        named = re.match(r"[\w./-]+\.\w", name) is not None
        short = re.sub(r"[\w.-]+/", "", name)
        own = named and is_own(package_of(name))
        return Type(short, kind, size, own, 0, partial(self._fields, entry, kind))

    def _fields(self, entry: _Entry, kind: Kind) -> list[Field]:
        with suppress(BadBinary, KeyError):
            if kind == Kind.STRUCT:
                members = (each.values for each in self._children(entry) if each.tag == _MEMBER)
                return [Field(m[_NAME], m[_OFFSET], self._type(m[_TYPE])) for m in members]
            if kind != Kind.MAP:
                return [
                    Field("", 0, self._type(entry.values.get(_GO_ELEMENT) or entry.values[_TYPE]))
                ]
        return []

    def _read_locals(self, function: str) -> Iterator[Local]:
        wanted, at = function.encode() + b"\0", 0
        while (at := self._info.find(wanted, at + 1)) > 0:
            if self._abbreviations.get(self._info[at - 1], (0,))[0] != _SUBPROGRAM:
                continue
            for child in self._children(self._entry(at - 1)):
                values = child.values
                if child.tag in (_PARAMETER, _VARIABLE) and {_LOCATION, _NAME} <= values.keys():
                    places = dict(
                        p for each in self._expressions(values[_LOCATION]) for p in _places(each)
                    )
                    held = self._type(values[_TYPE])
                    if isinstance(values[_LOCATION], bytes) and len(places) == 1:
                        start = min(places)
                        places = {start + n: n for n in range(0, min(held.size, 1 << 15), 8)}
                    # A variable that has moved to the heap leaves a pointer, named `&x`.
                    yield Local(values[_NAME].removeprefix("&"), held, places)
            return

    def _expressions(self, location: bytes | int) -> Iterator[bytes]:
        if isinstance(location, bytes):
            yield location
            return
        lists, new = self._location_lists
        data = Cursor(lists, location)
        for _ in range(_MOST_RANGES):
            if not new:
                if (start := data.integer(8), data.integer(8)) == (0, 0):
                    return
                if start != 2**64 - 1:
                    yield data.take(data.integer(2))
            elif (kind := data.integer(1)) == 1:  # DW_LLE_base_addressx
                data.leb()
            elif kind == 4:  # DW_LLE_offset_pair
                data.leb(), data.leb()
                yield data.take(data.leb())
            else:
                return

    @cached_property
    def _location_lists(self) -> tuple[bytes, bool]:
        """And whether they have the form of DWARF 5."""
        new = self._section(".debug_loclists")
        return (new, True) if new else (self._section(".debug_loc"), False)


def _value(data: Cursor, form: int) -> Any:
    if form in _FIXED_FORMS:
        return data.integer(_FIXED_FORMS[form])
    if form in (_SIGNED, _UNSIGNED, _ADDRESS_INDEX):
        return data.leb(form == _SIGNED)
    if form == _STRING:
        return data.string().decode(errors="replace")
    if form == _BLOCK:
        return data.take(data.integer(1))
    raise Malformed


def _places(expression: bytes) -> Iterator[tuple[int, int]]:
    """The pieces of a variable that are on the stack: where, and their offsets in the variable."""
    data, offset = Cursor(expression), 0
    while data.more():
        if (operation := data.integer(1)) in (_FROM_FRAME, _AT_FRAME):
            yield data.leb(signed=True) if operation == _FROM_FRAME else 0, offset
        elif operation == _PIECE:
            offset += data.leb()
        elif operation not in _REGISTERS:
            return
