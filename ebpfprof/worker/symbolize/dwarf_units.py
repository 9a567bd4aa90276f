"""Reads what split DWARF needs of a compilation unit: its header, its root and its ranges."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from ebpfprof.worker.elf.encoding import Cursor, Malformed
from ebpfprof.worker.elf.file import BadBinary

UT_COMPILE, UT_SKELETON, UT_SPLIT_COMPILE = 1, 4, 5
AT_STMT_LIST, AT_LOW_PC, AT_HIGH_PC, AT_COMP_DIR, AT_RANGES = 0x10, 0x11, 0x12, 0x1B, 0x55
AT_GNU_DWO_ID = 0x2131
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


class Header(NamedTuple):
    version: int
    kind: int
    """0 before DWARF 5."""
    abbreviations: int
    unit_id: int | None
    """Before DWARF 5 it is an attribute of the root."""
    root: int
    """The offset of the root entry in the unit."""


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
    """Only 32-bit DWARF for 64-bit addresses is supported."""
    reader = Cursor(unit)
    size, version = reader.integer(4) + 4, reader.integer(2)
    if size > 0xFFFFFFF0 or not 2 <= version <= 5:
        raise BadBinary("its debug info has a form that is not supported")
    if version < 5:
        return Header(version, 0, reader.integer(4), None, reader.at + 1)
    kind, _, abbreviations = reader.integer(1), reader.integer(1), reader.integer(4)
    unit_id = reader.integer(8) if kind in (UT_SKELETON, UT_SPLIT_COMPILE) else None
    return Header(version, kind, abbreviations, unit_id, reader.at)


def read_root(unit: bytes, header: Header, abbreviations: bytes) -> Root:
    """`abbreviations` starts with the unit's own."""
    entry, table = Cursor(unit, header.root), Cursor(abbreviations)
    wanted = entry.leb()
    code = unit[header.root : entry.at]
    while True:
        start = table.at
        if not (number := table.leb()):
            raise Malformed
        table.leb(), table.integer(1)  # The tag, and whether there are children.
        declared = list(islice(_declared(table), _MAX_ATTRIBUTES))
        if number == wanted:
            break
    attributes = {name: Attribute(form, _value(entry, form, n)) for name, form, n in declared}
    return Root(attributes, code, slice(start, table.at), entry.at)


def range_list(data: bytes, base: int, addresses: bytes | None) -> Iterator[tuple[int, int]]:
    """The starts and ends in a list of DWARF 5, or without a table of addresses, of DWARF 4."""
    reader = Cursor(data)
    for _ in range(MAX_RANGES):
        if addresses is None:
            start, end = reader.integer(8), reader.integer(8)
            if start == end == 0:
                return
            if start == 2**64 - 1:
                base = end
            else:
                yield base + start, base + end
            continue
        match reader.integer(1):
            case 1:
                base = address_at(addresses, reader.leb())
            case 2:
                yield address_at(addresses, reader.leb()), address_at(addresses, reader.leb())
            case 3:
                yield (start := address_at(addresses, reader.leb())), start + reader.leb()
            case 4:
                yield base + reader.leb(), base + reader.leb()
            case 5:
                base = reader.integer(8)
            case 6:
                yield reader.integer(8), reader.integer(8)
            case 7:
                yield (start := reader.integer(8)), start + reader.leb()
            case _:
                return


def address_at(addresses: bytes, index: int) -> int:
    return Cursor(addresses, 8 * index).integer(8)


def _declared(table: Cursor) -> Iterator[tuple[int, int, int]]:
    """Each attribute's name, its form, and its value if the abbreviation holds that."""
    while (pair := (table.leb(), table.leb())) != (0, 0):
        yield *pair, table.leb() if pair[1] == FORM_IMPLICIT_CONST else 0


def _value(entry: Cursor, form: int, constant: int) -> int:
    if form in _SIZES:
        return entry.integer(_SIZES[form])
    if form in _LEB128_FORMS:
        return entry.leb()
    if form == FORM_STRING:
        constant = entry.at
        entry.string()
    elif form != FORM_IMPLICIT_CONST:
        raise BadBinary("its debug info has a form that is not supported")
    return constant
