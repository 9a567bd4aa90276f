"""What a binary keeps of the units whose debug info was split off with -gsplit-dwarf."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from ebpfprof.common.text import c_string
from ebpfprof.worker.elf.encoding import Cursor
from ebpfprof.worker.elf.file import BadBinary
from ebpfprof.worker.symbolize import dwarf_units as units
from ebpfprof.worker.symbolize.dwarf_image import Contents, all_units
from ebpfprof.worker.symbolize.dwarf_units import Attribute

MAX_UNITS = 1 << 18

_AT_STR_OFFSETS_BASE, _AT_ADDR_BASE, _AT_RNGLISTS_BASE, _AT_DWO_NAME = 0x72, 0x73, 0x74, 0x76
_AT_GNU_DWO_NAME, _AT_GNU_RANGES_BASE, _AT_GNU_ADDR_BASE = 0x2130, 0x2132, 0x2133
_GNU_DWO_NAME_DECLARED = b"\xb0\x42"
_MAX_PATH = 4096
_MAX_SKELETON = 4 * _MAX_PATH
_MAX_RANGES = 1 << 22
_RANGE_BYTES = 24
_USUAL_LIST_BYTES = 512


class Skeleton(NamedTuple):
    unit_id: int
    folder: str
    """Where the compiler ran."""
    name: str
    """The path of the .dwo file, relative to that folder."""
    base_address: int
    line_table: int
    address_table: int
    range_table: int
    """These three are offsets in the binary's sections. The last is for DWARF 4."""


class Skeletons:
    def __init__(self, sections: Mapping[str, Contents]) -> None:
        self._sections = sections
        self._ranges: list[tuple[int, int, Skeleton]] = []
        self._abbreviations = sections["abbrev"][:] if "addr" in sections else b""
        self._has_gnu_form = _GNU_DWO_NAME_DECLARED in self._abbreviations
        tables, info = set(), sections["info"] if self._abbreviations else b""
        for start, end in islice(all_units(info), MAX_UNITS):
            if len(self._ranges) > _MAX_RANGES:
                break
            with suppress(BadBinary):
                if skeleton := self._add(info[start : min(end, start + _MAX_SKELETON)]):
                    tables.add(skeleton.address_table)
        self._address_tables = sorted(tables)
        self._ranges.sort()
        self._abbreviations = b""

    def __len__(self) -> int:
        return len(self._ranges)

    def at(self, address: int) -> Skeleton | None:
        nearest = bisect_right(self._ranges, address, key=lambda row: row[0]) - 1
        inside = nearest >= 0 and address < self._ranges[nearest][1]
        return self._ranges[nearest][2] if inside else None

    def sections_for(self, skeleton: Skeleton) -> dict[str, bytes]:
        """What its split unit refers to in the binary, cut so that every offset counts from 0."""
        tables = self._address_tables
        following = tables[bisect_right(tables, skeleton.address_table) :]
        line_table_size = self._number("line", skeleton.line_table) + 4
        return {
            "addr": self._read("addr", skeleton.address_table, *following[:1]),
            "line": self._read("line", skeleton.line_table, skeleton.line_table + line_table_size),
            "line_str": self._read("line_str", 0),
            "ranges": self._read("ranges", skeleton.range_table),
        }

    def _add(self, unit: bytes) -> Skeleton | None:
        header = units.read_header(unit)
        if header.kind != units.UT_SKELETON and (header.kind or not self._has_gnu_form):
            return None
        start = header.abbreviations
        abbreviations = self._abbreviations[start : start + _MAX_SKELETON]
        found = units.read_root(unit, header, abbreviations).attributes
        values = {name: attribute.value for name, attribute in found.items()}
        name = found.get(_AT_DWO_NAME) or found.get(_AT_GNU_DWO_NAME)
        unit_id = values.get(units.AT_GNU_DWO_ID, header.unit_id)
        if name is None or unit_id is None or units.AT_STMT_LIST not in values:
            return None
        table = values.get(_AT_ADDR_BASE, values.get(_AT_GNU_ADDR_BASE, 0))
        offsets = values.get(_AT_STR_OFFSETS_BASE, 0)
        skeleton = Skeleton(
            unit_id,
            self._string(found[units.AT_COMP_DIR], unit, offsets)
            if units.AT_COMP_DIR in found
            else "",
            self._string(name, unit, offsets),
            self._address(found[units.AT_LOW_PC], table) if units.AT_LOW_PC in found else 0,
            values[units.AT_STMT_LIST],
            table,
            values.get(_AT_GNU_RANGES_BASE, 0),
        )
        covered = self._covered(skeleton, found, header.version)
        # A linker leaves the ranges of code that it dropped at address 0 or 1.
        self._ranges += [(start, end, skeleton) for start, end in covered if 1 < start < end]
        return skeleton

    def _covered(
        self, skeleton: Skeleton, found: dict[int, Attribute], version: int
    ) -> Iterator[tuple[int, int]]:
        base, table = skeleton.base_address, skeleton.address_table
        if high := found.get(units.AT_HIGH_PC):
            absolute = high.form in (units.FORM_ADDR, *units.ADDRESS_INDEXES)
            yield base, self._address(high, table) if absolute else base + high.value
        elif listed := found.get(units.AT_RANGES):
            at = listed.value
            if listed.form == units.FORM_RNGLISTX and (lists := found.get(_AT_RNGLISTS_BASE)):
                at = lists.value + self._number("rnglists", lists.value + 4 * at)
            section = "rnglists" if version == 5 else "ranges"
            addresses = None
            if version == 5:
                addresses = self._read("addr", table, table + self._number("addr", table - 8))
            yield from self._range_list(section, at, base, addresses)

    def _range_list(
        self, section: str, at: int, base: int, addresses: bytes | None
    ) -> list[tuple[int, int]]:
        """Nothing gives a list's length, so ever larger pieces of the section are tried."""
        size = _USUAL_LIST_BYTES
        while size < _RANGE_BYTES * units.MAX_RANGES:
            with suppress(BadBinary):
                return list(units.range_list(self._read(section, at, at + size), base, addresses))
            size *= 8
        return list(units.range_list(self._read(section, at, at + size), base, addresses))

    def _address(self, attribute: Attribute, table: int) -> int:
        if attribute.form == units.FORM_ADDR:
            return attribute.value
        return self._number("addr", table + 8 * attribute.value, 8)

    def _string(self, attribute: Attribute, unit: bytes, offsets: int) -> str:
        form, at = attribute
        if form not in (units.FORM_STRING, units.FORM_STRP, units.FORM_LINE_STRP):
            at = self._number("str_offsets", offsets + 4 * at)
        section = "line_str" if form == units.FORM_LINE_STRP else "str"
        data = unit[at:] if form == units.FORM_STRING else self._read(section, at, at + _MAX_PATH)
        return c_string(data)

    def _number(self, section: str, at: int, size: int = 4) -> int:
        return Cursor(self._read(section, at, at + size)).integer(size)

    def _read(self, section: str, start: int, end: int = 2**64) -> bytes:
        return self._sections.get(section, b"")[start:end] if start >= 0 else b""
