"""Where probes go in a binary."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from msgspec import field

from ebpfprof.worker.job import Job
from ebpfprof.worker.sites.model import Argument, Exit, Function, Marker, Site, Sites

if TYPE_CHECKING:
    from ebpfprof.worker.elf.file import ElfFile
    from ebpfprof.worker.symbolize.sources import Sources

__all__ = ["Argument", "Exit", "FindSites", "Function", "Marker", "Site", "Sites"]


class FindSites(Job[Sites]):
    """Files: the binary, then what may be its debug files."""

    urgent: ClassVar[bool] = True
    seconds: ClassVar[float] = 30.0

    functions: dict[str, int] = field(default_factory=dict)
    """Linker names, each with the number of its arguments that a probe needs."""
    patterns: list[str] = field(default_factory=list)
    """Globs on demangled names."""
    exits: bool = False
    through_tail_calls: bool = False
    """A tail call within the binary is replaced by the exits of its callee."""
    markers: list[str] = field(default_factory=list)
    """Globs on `provider:name`."""
    symbols: list[str] = field(default_factory=list)
    limit: int = 256
    """On the number of functions."""
    addresses: dict[str, int] = field(default_factory=dict)
    """Functions that have no symbol, by the names to give them. Two arguments are to be had."""
    early_exits: bool = False
    """Cheaper exits, a few instructions early: argument 0 is the result, if it can be had."""
    results: list[str] = field(default_factory=list)
    """Functions that get cheap exits which all have the result, and know the stack's depth."""
    stored_results: list[str] = field(default_factory=list)
    """Likewise, but the exits come after the functions' last stores."""

    def run(self, files: Sequence[int]) -> Sites:
        from ebpfprof.worker.elf.file import ElfFile
        from ebpfprof.worker.symbolize.sources import Sources

        elf = ElfFile(files[0])
        return self.search(elf, Sources.of(elf, files[1:]))

    def search(self, elf: "ElfFile", sources: "Sources") -> Sites:
        from ebpfprof.worker.elf.records import DT_NEEDED, DT_SONAME
        from ebpfprof.worker.sites.functions import FunctionFinder
        from ebpfprof.worker.sites.markers import find_markers

        finder = FunctionFinder(elf, sources, self.early_exits)
        finder.want_results(self.results, self.stored_results)
        finder.match_names(self.functions)
        finder.match_addresses(self.addresses)
        finder.match_patterns(self.patterns)
        functions, left_out = finder.place(self.exits, self.through_tail_calls, self.limit)
        return Sites(
            functions,
            list(find_markers(elf, sources, self.markers)) if self.markers else [],
            {name: found.address for name in self.symbols if (found := sources.find(name))},
            has_symtab=sources.static_table is not None,
            dynamic=DT_NEEDED in elf.dynamic or DT_SONAME in elf.dynamic,
            go=finder.go,
            left_out=left_out,
        )
