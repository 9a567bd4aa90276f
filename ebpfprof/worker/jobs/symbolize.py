"""Jobs that give addresses their names."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import msgspec

from ebpfprof.common.arrays import U64
from ebpfprof.common.symbols import NameSource, Symbol
from ebpfprof.worker.job import Job

if TYPE_CHECKING:
    from ebpfprof.worker.elf.file import ElfFile
    from ebpfprof.worker.symbolize.split_dwarf import SplitUnits


class SplitUnit(msgspec.Struct, frozen=True):
    """A compilation unit whose debug info is in a .dwo file, or in the binary's .dwp."""

    id: int
    folder: str
    name: str


class Symbolized(msgspec.Struct):
    source: NameSource
    symbols: list[list[Symbol]]
    """For each address: the function, then the functions inlined into it, outermost first."""
    wanted: list[SplitUnit] = []
    """Some addresses lack their lines until the job is run again with these units' files."""
    missing: list[SplitUnit] = []
    """None of the files held these."""
    problem: str | None = None
    """What else the names lack, and why."""


class SymbolizeAddresses(Job[Symbolized]):
    """Names ELF addresses.

    The files are the binary, any candidates for its debug file, and last those for `offered`.
    """

    seconds = 240.0  # Half of it is for debuginfod.

    module_name: str
    addresses: U64
    dwarf: bool = True
    offered: tuple[SplitUnit, ...] = ()
    offered_files: int = 0
    recorded: tuple[str, int | None] | None = None
    """The build id and debug link's CRC of a binary that may be gone: all files are candidates."""

    def run(self, files: Sequence[int]) -> Symbolized:
        from ebpfprof.worker.sites.wrappers import with_block_uses
        from ebpfprof.worker.symbolize import cache

        own = len(files) - self.offered_files
        with cache.symbolizer_for(files[:own], self.recorded, self.dwarf) as symbolizer:
            units = self._load(symbolizer.split, files[own:]) if symbolizer.split else {}
            chains = symbolizer.symbols(self.module_name, self.addresses)
            if self.dwarf:  # Else this is the second try, which leaves out all that it can.
                chains = with_block_uses(symbolizer, self.module_name, self.addresses, chains)
            return Symbolized(
                symbolizer.source,
                chains,
                wanted=[unit for unit, found in units.items() if found is None],
                missing=[unit for unit, found in units.items() if found is False],
                problem=symbolizer.sources.problem,
            )

    def _load(self, split: "SplitUnits", files: Sequence[int]) -> dict[SplitUnit, bool | None]:
        addresses, offered = self.addresses.tolist(), {unit.id for unit in self.offered}
        split.load([s for s in split.skeletons_at(addresses) if s.unit_id in offered], files)
        return {SplitUnit(*s[:3]): found for s, found in split.skeletons_at(addresses).items()}

    def fallback(self) -> Self | None:
        return msgspec.structs.replace(self, dwarf=False) if self.dwarf else None


class RateDebugFiles(Job[list[NameSource]]):
    """The names that each file's headers offer for a recorded binary."""

    cacheable = True

    build_id: str
    has_debug_link: bool

    def run(self, files: Sequence[int]) -> list[NameSource]:
        from ebpfprof.worker.elf.file import ElfFile, unless_corrupt

        opened = (unless_corrupt(ElfFile, file) for file in files)
        return [(elf and unless_corrupt(self._rate, elf)) or NameSource.NONE for elf in opened]

    def _rate(self, elf: "ElfFile") -> NameSource:
        both_have_ids = self.build_id and elf.build_id
        if not (elf.build_id == self.build_id if both_have_ids else self.has_debug_link):
            return NameSource.NONE
        if elf.section_header(".debug_info"):
            return NameSource.DEBUG_INFO
        has_symtab = any(section.type == "SHT_SYMTAB" for section in elf.sections)
        return NameSource.SYMTAB if has_symtab else NameSource.DYNSYM


class SymbolizeKernel(Job[Symbolized]):
    """Turns the symbols that the kernel gave for offsets from `_text` into frames' names."""

    offsets: list[int]
    symbols: list[str]

    def run(self, files: Sequence[int]) -> Symbolized:
        from ebpfprof.worker.symbolize.demangle import function_name

        names = [
            [Symbol(function_name(symbol) if symbol else f"kernel+{offset:#x}", named=bool(symbol))]
            for offset, symbol in zip(self.offsets, self.symbols, strict=True)
        ]
        return Symbolized(NameSource.SYMTAB, names)
