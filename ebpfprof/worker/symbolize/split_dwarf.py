"""Lines and inlined calls from the .dwo and .dwp files of a binary that has split DWARF.

symbolic knows neither, so each split unit is recast as an ordinary one. Its root gives way to
another of the same size, and so every other entry keeps its offset.
"""

import posixpath
import struct
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np

from ebpfprof.worker.elf.encoding import Cursor, Malformed
from ebpfprof.worker.elf.file import BadBinary, ElfFile
from ebpfprof.worker.symbolize import dwarf_units as units
from ebpfprof.worker.symbolize.dwarf_image import Contents, all_units, contents_of
from ebpfprof.worker.symbolize.dwarf_units import AT_GNU_DWO_ID, AT_LOW_PC, AT_RANGES, AT_STMT_LIST
from ebpfprof.worker.symbolize.skeletons import Skeleton, Skeletons
from ebpfprof.worker.symbolize.symcache import SourceLocation, SymCache

_PARTS = ("abbrev", "str_offsets", "rnglists")
# The columns of a package's index. Before DWARF 5, number 8 stands for macros.
_COLUMNS = {1: "info", 3: "abbrev", 6: "str_offsets", 8: "rnglists"}
_MAX_UNITS_IN_FILE = 1 << 12
_TAG_COMPILE_UNIT, _AT_LANGUAGE, _AT_DESCRIPTION = 0x11, 0x13, 0x5A
_HEADER_SIZES = {"str_offsets": 8, "rnglists": 12}

Parts = dict[str, bytes]
"""A unit's own pieces of the sections, by their names without `.debug_` and `.dwo`."""


class SplitUnits:
    def __init__(self, skeletons: Skeletons, base: int) -> None:
        self._skeletons, self._base = skeletons, base
        self._caches: dict[Skeleton, SymCache | None] = {}
        self.nbytes = 0

    def skeletons_at(self, addresses: Sequence[int]) -> dict[Skeleton, bool | None]:
        """For each: whether its unit was found, or None if it has yet to be looked for."""
        found = filter(None, map(self._skeletons.at, addresses))
        return {s: bool(self._caches[s]) if s in self._caches else None for s in found}

    def load(self, skeletons: Collection[Skeleton], files: Sequence[int]) -> None:
        """A unit that none of the files holds, as after a new build, stays without lines."""
        wanted = {skeleton.unit_id: skeleton for skeleton in skeletons}
        for descriptor in files:
            with suppress(BadBinary):
                file = ElfFile(descriptor)
                for unit_id, parts in _units_in(file, set(wanted)):
                    with suppress(BadBinary, KeyError):
                        self._index(wanted[unit_id], file, parts)
                        del wanted[unit_id]
        self._caches = dict.fromkeys(skeletons) | self._caches

    def locations(self, address: int) -> list[SourceLocation]:
        skeleton = self._skeletons.at(address)
        if skeleton is None or (cache := self._caches.get(skeleton)) is None:
            return []
        folder = skeleton.folder if posixpath.isabs(skeleton.folder) else ""
        return [
            SourceLocation(symbol, file and posixpath.normpath(posixpath.join(folder, file)), line)
            for symbol, file, line in cache.locations(address)
        ]

    def _index(self, skeleton: Skeleton, file: ElfFile, parts: Parts) -> None:
        own = self._skeletons.sections_for(skeleton)
        base_index = len(own["addr"]) // 8
        own["addr"] = own["addr"][: 8 * base_index] + skeleton.base_address.to_bytes(8, "little")
        strings = _section(file, "str")
        sections: dict[str, Contents] = {**own, **_recast(parts, base_index), "str": strings}
        self._caches[skeleton] = cache = SymCache(file, sections, self._base)
        self.nbytes += cache.nbytes


def _recast(parts: Parts, base_index: int) -> Parts:
    unit, table = parts["info"], parts["abbrev"]
    header = units.read_header(unit)
    root = units.read_root(unit, header, table)
    recast = {"str_offsets": parts["str_offsets"]}
    if header.version == 5:
        start = unit[:6] + struct.pack("<BBI", units.UT_COMPILE, 8, 0)
        recast = {name: parts[name][size:] for name, size in _HEADER_SIZES.items()}
    else:
        start = unit[:6] + struct.pack("<IB", 0, 8)
    start += root.code + struct.pack("<II", 0, base_index)[:7]
    if len(start) >= root.end or base_index >> 24:
        raise BadBinary("its debug info has a form that is not supported")
    language = root.attributes[_AT_LANGUAGE].value if _AT_LANGUAGE in root.attributes else 0
    declaration = (
        *(_TAG_COMPILE_UNIT, True),
        *(AT_STMT_LIST, units.FORM_SEC_OFFSET, AT_LOW_PC, units.FORM_ADDRX3),
        *(_AT_DESCRIPTION, units.FORM_STRING),  # fills the rest
        *(_AT_LANGUAGE, units.FORM_IMPLICIT_CONST, language if language < 64 else 0),
        *(AT_RANGES, units.FORM_IMPLICIT_CONST, 0),  # or a unit at address 0 counts as dropped
        *(0, 0),
    )
    others = table[: root.abbreviation.start] + table[root.abbreviation.stop :]
    recast["info"] = start.ljust(root.end - 1) + b"\0" + unit[root.end :]
    recast["abbrev"] = root.code + bytes(declaration) + others
    return recast


def _units_in(file: ElfFile, wanted: set[int]) -> Iterator[tuple[int, Parts]]:
    if index := file.section(".debug_cu_index"):
        yield from _units_in_package(file, index.data, wanted)
        return
    shared = {name: _section(file, name)[:] for name in _PARTS}
    # GCC gives each type unit a section of this name, too.
    for section in (s for s in file.sections if s.name == ".debug_info.dwo"):
        info = file.contents(section)
        for start, end in islice(all_units(info), _MAX_UNITS_IN_FILE):
            header = units.read_header(unit := info[start:end])
            parts = shared | {"info": unit, "abbrev": shared["abbrev"][header.abbreviations :]}
            unit_id = header.unit_id
            if header.version < 5:
                found = units.read_root(unit, header, parts["abbrev"]).attributes
                unit_id = found[AT_GNU_DWO_ID].value if AT_GNU_DWO_ID in found else None
            if unit_id is not None and unit_id in wanted:
                yield unit_id, parts


def _units_in_package(file: ElfFile, index: bytes, wanted: set[int]) -> Iterator[tuple[int, Parts]]:
    """The index is a hash table of ids and row numbers, then rows of offsets and rows of sizes."""
    reader = Cursor(index, 4)
    columns, count, slots = (reader.integer(4) for _ in range(3))
    if reader.at + 12 * slots + 4 * columns * (2 * count + 1) > len(index) or not columns:
        raise Malformed
    ids = np.frombuffer(index, "<u8", slots, reader.at)
    rows = np.frombuffer(index, "<u4", slots, reader.at + 8 * slots)
    cells = np.frombuffer(index, "<u4", columns * (2 * count + 1), reader.at + 12 * slots)
    cells = cells.reshape(-1, columns)
    sections: Mapping[str, Contents] = {name: _section(file, name) for name in _COLUMNS.values()}
    found = np.isin(ids, np.array(list(wanted), np.uint64)) & (rows > 0) & (rows <= count)
    for unit_id, row in dict(zip(ids[found].tolist(), rows[found].tolist(), strict=True)).items():
        parts = dict.fromkeys(sections, b"")
        for column, at, size in cells[[0, row, count + row]].T[:16].tolist():
            if name := _COLUMNS.get(column):
                parts[name] = sections[name][at : at + size]
        yield unit_id, parts


def _section(file: ElfFile, name: str) -> Contents:
    header = file.section_header(f".debug_{name}.dwo")
    return contents_of(file, header) if header else b""
