"""Where the probes of --calls go in a binary."""

from fnmatch import fnmatchcase
from functools import cache
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from ebpfprof.common.arrays import U64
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
        from ebpfprof.worker.elf.file import unless_corrupt
        from ebpfprof.worker.sites.callers import return_sites
        from ebpfprof.worker.symbolize.demangle import function_name
        from ebpfprof.worker.symbolize.plt import Plt

        sites, plt = super().search(elf, sources), Plt(elf)
        names = {f.address: f.names[0] for f in sites.functions if ends_unseen(f)}

        @cache
        def name_stub(address: int) -> None:
            callee, table = unless_corrupt(plt.callee, address), sources.dynamic_table
            symbol = table.name(callee.symbol) if callee and table else ""
            name = function_name(symbol)
            if symbol and any(fnmatchcase(name, p) or symbol == p for p in self.patterns):
                names[address] = name

        def wanted(targets: U64) -> U64:
            for address in np.unique(targets[plt.covers(targets)]).tolist():
                name_stub(address)
            return np.fromiter(names, np.uint64)

        found = return_sites(elf, sources.extents, wanted)
        markers = [Marker("caller", names[target], site) for target, site in found]
        return msgspec.structs.replace(sites, markers=markers)
