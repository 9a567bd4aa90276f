"""Files, lines and inlined functions, from only those compilation units that were sampled.

Indexing all of glibc's DWARF takes 0.25 s and 50 MB, and a profile needs little of it.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ebpfprof.common.arrays import I64, U64
from ebpfprof.worker.elf.file import BadBinary, ElfFile, unless_corrupt
from ebpfprof.worker.symbolize import dwarf_image, dwz
from ebpfprof.worker.symbolize.dwarf_image import all_units, unit_end
from ebpfprof.worker.symbolize.skeletons import Skeletons
from ebpfprof.worker.symbolize.split_dwarf import SplitUnits
from ebpfprof.worker.symbolize.symcache import SourceLocation, SymCache

_UNLISTED = -1
"""The key for all the units that .debug_aranges leaves out. Clang lists none."""
_BATCH_BYTES = 4 << 20
# DW_AT_abstract_origin and DW_AT_specification as DW_FORM_ref_addr, in an abbreviation.
_CROSS_REFERENCES = (b"\x31\x10", b"\x47\x10")
_RANGE = np.dtype([("start", "<u8"), ("size", "<u8")])


class Lines:
    def __init__(self, elf: ElfFile, supplement: ElfFile | None = None) -> None:
        """`supplement` is the file that dwz moved shared debug info to."""
        self._elf = elf
        self._sections = dwarf_image.dwarf_sections(elf)
        if not {"info", "abbrev", "line"} <= self._sections.keys():
            raise BadBinary("its debug info has no line table")
        self._caches: dict[int, Sequence[SymCache]] = {}
        self._cache_bytes = 0
        self._base = elf.segments[0].address if elf.segments else 0
        skeletons = Skeletons(self._sections)
        self.split = SplitUnits(skeletons, self._base) if skeletons else None
        abbreviations = self._sections["abbrev"][:]
        # After link-time optimisation or dwz, units refer to each other and cannot be taken apart.
        whole = supplement or any(pair in abbreviations for pair in _CROSS_REFERENCES)
        listing = None if whole else elf.section(".debug_aranges")
        self._starts, self._ends, self._units = _address_ranges(listing.data if listing else b"")
        if not len(self._units):
            views = dwz.views(self._sections, supplement) if supplement else [self._sections]
            self._remember([_UNLISTED], [SymCache(elf, view, self._base) for view in views])
            self._sections = {}

    @property
    def nbytes(self) -> int:
        inflated = dwarf_image.bytes_in_memory(self._sections)
        split = self.split.nbytes if self.split else 0
        return split + self._cache_bytes + inflated + 3 * self._units.nbytes

    def locations(self, addresses: U64) -> Iterator[list[SourceLocation]]:
        """For each address the calls that lead to it, outermost first; none if unknown."""
        units = [_UNLISTED] * len(addresses)
        if len(self._units):
            nearest = np.searchsorted(self._starts, addresses, side="right") - 1
            listed = (nearest >= 0) & (addresses < self._ends[nearest])
            units = np.where(listed, self._units[nearest], _UNLISTED).tolist()
        self._index(set(units) - self._caches.keys())
        for unit, address in zip(units, addresses.tolist(), strict=True):
            if self.split and (chain := self.split.locations(address)):
                yield chain
                continue
            chain = []
            for cache in self._caches[unit]:
                locations = cache.locations(address)
                chain = (
                    _merged(chain, locations)
                    if len(chain) == len(locations)
                    else chain or locations
                )
                if all(location.symbol for location in chain[1:]):
                    break
            yield chain

    def _index(self, units: set[int]) -> None:
        info = self._sections.get("info", b"")
        if _UNLISTED in units:
            listed = set(self._units.tolist())
            self._index_together([_UNLISTED], (at for at, _ in all_units(info) if at not in listed))
        # A few at a time: symbolic needs several times the size of what it is given.
        batch: list[int] = []
        size = 0
        for unit in sorted(units - {_UNLISTED}):
            batch.append(unit)
            size += unit_end(info, unit) - unit
            if size > _BATCH_BYTES:
                self._index_together(batch, batch)
                batch, size = [], 0
        self._index_together(batch, batch)

    def _index_together(self, keys: list[int], units: Iterable[int]) -> None:
        section = self._sections.get("info", b"")
        info = b"".join(section[unit : unit_end(section, unit)] for unit in units)
        sections = self._sections | {"info": info}
        cache = unless_corrupt(SymCache, self._elf, sections, self._base) if info else None
        if cache is None and len(keys) > 1:  # Find the damaged unit, and keep the others.
            for half in (keys[: len(keys) // 2], keys[len(keys) // 2 :]):
                self._index_together(half, half)
        else:
            self._remember(keys, [cache] if cache else [])

    def _remember(self, keys: list[int], caches: list[SymCache]) -> None:
        self._caches |= dict.fromkeys(keys, caches)
        self._cache_bytes += sum(cache.nbytes for cache in caches)


def _merged(first: list[SourceLocation], second: list[SourceLocation]) -> list[SourceLocation]:
    return [
        a if a.symbol else a._replace(symbol=b.symbol) for a, b in zip(first, second, strict=True)
    ]


def _address_ranges(data: bytes) -> tuple[U64, U64, I64]:
    """The starts, ends and units that .debug_aranges lists, by start."""
    pieces, units, counts, at = [], [], [], 0
    while at + 16 <= len(data):
        length, version, unit, address_size = struct.unpack_from("<IHIB", data, at)
        end = at + 4 + length
        if (version, address_size) != (2, 8) or not at + 16 <= end <= len(data):
            break  # 64-bit DWARF or damage: the remaining units count as unlisted.
        counts.append((end - at - 16) // _RANGE.itemsize)
        pieces.append(data[at + 16 : at + 16 + counts[-1] * _RANGE.itemsize])
        units.append(unit)
        at = end
    ranges = np.frombuffer(b"".join(pieces), _RANGE)
    owners = np.repeat(np.array(units, np.int64), np.array(counts, np.int64))
    # A linker leaves the ranges of code that it dropped at address 0.
    kept = np.flatnonzero((ranges["start"] > 0) & (ranges["size"] > 0))
    # Every unit that had a copy of an inline function lists the one that was kept: take the first.
    kept = kept[np.unique(ranges["start"][kept], return_index=True)[1]]
    return ranges["start"][kept], ranges["start"][kept] + ranges["size"][kept], owners[kept]
