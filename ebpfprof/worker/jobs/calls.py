"""Where the probes of --calls go in a binary."""

from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import msgspec

from ebpfprof.worker.jobs.sites import FindSites, Function, Marker, Sites

if TYPE_CHECKING:
    from ebpfprof.worker.elf.file import ElfFile
    from ebpfprof.worker.symbolize.sources import SymbolSources


def ends_unseen(function: Function) -> bool:
    """Some of its calls end in other code, so that only its callers see them return."""
    return function.exits is None or any(way_out.tail_call for way_out in function.exits)


class FindCallSites(FindSites):
    """Its markers are where calls return to: those of this file's functions whose end is unseen,
    and those of any matching function through the PLT. Each has the callee's name."""

    def search(self, elf: "ElfFile", sources: "SymbolSources") -> Sites:
        from ebpfprof.worker.sites.callers import return_sites
        from ebpfprof.worker.symbolize.demangle import function_name

        def name_if_wanted(symbol: str) -> str | None:
            name = function_name(symbol)
            return name if any(fnmatchcase(name, p) or symbol == p for p in self.patterns) else None

        sites = super().search(elf, sources)
        own = {f.address: f.names[0] for f in sites.functions if ends_unseen(f)}
        found = return_sites(elf, sources, own, name_if_wanted)
        return msgspec.structs.replace(sites, markers=[Marker("caller", *each) for each in found])
