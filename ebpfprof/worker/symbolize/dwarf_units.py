"""Reads what split DWARF needs of a compilation unit: its header, its root and its ranges."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from ebpfprof.worker.elf.file import BadBinary

UT_COMPILE, UT_SKELETON, UT_SPLIT_COMPILE = 1, 4, 5
FORM_ADDR, FORM_STRING, FORM_STRP, FORM_SEC_OFFSET = 0x01, 0x08, 0x0E, 0x17
FORM_LINE_STRP, FORM_IMPLICIT_CONST, FORM_RNGLISTX, FORM_ADDRX3 = 0x1F, 0x21, 0x23, 0x2B
ADDRESS_INDEXES = (0x1B, 0x29, 0x2A, FORM_ADDRX3, 0x2C, 0x1F01)
MAX_RANGES = 1 << 16

_MAX_ATTRIBUTES = 256
_FORMS_BY_SIZE = {
    0: (0x19,),
    1: (0x0B, 0x0C, 0x25, 0x29),
    2: (0x05, 0x26, 0x2A),
    3: (0x27, FORM_ADDRX3),
    4: (0x06, FORM_STRP, FORM_SEC_OFFSET, FORM_LINE_STRP, 0x28, 0x2C),
    8: (FORM_ADDR, 0x07),
}
_SIZES = {form: size for size, forms in _FORMS_BY_SIZE.items() for form in forms}
_LEB128_FORMS = (0x0D, 0x0F, 0x1A, 0x1B, FORM_RNGLISTX, 0x1F01, 0x1F02)
_CORRUPT = "its debug info is corrupt"


class Reader:
    def __init__(self, data: bytes, at: int = 0) -> None:
        self.data, self.at = data, at

    def number(self, size: int) -> int:
        self.at += size
        if self.at > len(self.data):
            raise BadBinary(_CORRUPT)
        return int.from_bytes(self.data[self.at - size : self.at], "little")

    def leb128(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            value |= ((byte := self.number(1)) & 0x7F) << shift
            if byte < 0x80:
                return value
        raise BadBinary(_CORRUPT)

    def skip_string(self) -> None:
        self.at = self.data.find(b"\0", self.at) + 1
        if not self.at:
            raise BadBinary(_CORRUPT)


class Header(NamedTuple):
    size: int
    """Of the whole unit."""
    version: int
    kind: int
    """0 before DWARF 5."""
    abbreviations: int
    unit_id: int | None
    """Before DWARF 5 it is an attribute of the root."""
    root: int
    """Where that starts."""


class Attribute(NamedTuple):
    form: int
    value: int
    """For a string in place, its offset in the unit."""


class Root(NamedTuple):
    attributes: dict[int, Attribute]
    code: bytes
    """The number of its abbreviation, encoded."""
    abbreviation: slice
    end: int


def read_header(unit: bytes) -> Header:
    """Of 32-bit DWARF for 64-bit addresses."""
    reader = Reader(unit)
    size, version = reader.number(4) + 4, reader.number(2)
    if size > 0xFFFFFFF0 or not 2 <= version <= 5:
        raise BadBinary("its debug info has a form that is not supported")
    if version < 5:
        return Header(size, version, 0, reader.number(4), None, reader.at + 1)
    kind, _, abbreviations = reader.number(1), reader.number(1), reader.number(4)
    unit_id = reader.number(8) if kind in (UT_SKELETON, UT_SPLIT_COMPILE) else None
    return Header(size, version, kind, abbreviations, unit_id, reader.at)


def read_root(unit: bytes, header: Header, abbreviations: bytes) -> Root:
    """`abbreviations` starts with the unit's own."""
    entry, table = Reader(unit, header.root), Reader(abbreviations)
    wanted = entry.leb128()
    code = unit[header.root : entry.at]
    while True:
        start = table.at
        if not (number := table.leb128()):
            raise BadBinary(_CORRUPT)
        table.leb128(), table.number(1)  # The tag, and whether there are children.
        declared = list(islice(_declared(table), _MAX_ATTRIBUTES))
        if number == wanted:
            break
    attributes = {name: Attribute(form, _value(entry, form, n)) for name, form, n in declared}
    return Root(attributes, code, slice(start, table.at), entry.at)


def range_list(data: bytes, base: int, addresses: bytes | None) -> Iterator[tuple[int, int]]:
    """The starts and ends in a list of DWARF 5, or without a table of addresses, of DWARF 4."""
    reader = Reader(data)
    for _ in range(MAX_RANGES):
        if addresses is None:
            start, end = reader.number(8), reader.number(8)
            if start == end == 0:
                return
            if start == 2**64 - 1:
                base = end
            else:
                yield base + start, base + end
            continue
        match reader.number(1):
            case 1:
                base = address_at(addresses, reader.leb128())
            case 2:
                yield address_at(addresses, reader.leb128()), address_at(addresses, reader.leb128())
            case 3:
                yield (start := address_at(addresses, reader.leb128())), start + reader.leb128()
            case 4:
                yield base + reader.leb128(), base + reader.leb128()
            case 5:
                base = reader.number(8)
            case 6:
                yield reader.number(8), reader.number(8)
            case 7:
                yield (start := reader.number(8)), start + reader.leb128()
            case _:
                return


def address_at(addresses: bytes, index: int) -> int:
    return Reader(addresses, 8 * index).number(8)


def _declared(table: Reader) -> Iterator[tuple[int, int, int]]:
    """Each attribute's name, its form, and its value if the abbreviation holds that."""
    while (pair := (table.leb128(), table.leb128())) != (0, 0):
        yield *pair, table.leb128() if pair[1] == FORM_IMPLICIT_CONST else 0


def _value(entry: Reader, form: int, constant: int) -> int:
    if form in _SIZES:
        return entry.number(_SIZES[form])
    if form in _LEB128_FORMS:
        return entry.leb128()
    if form == FORM_STRING:
        constant = entry.at
        entry.skip_string()
    elif form != FORM_IMPLICIT_CONST:
        raise BadBinary("its debug info has a form that is not supported")
    return constant
