"""Where a Go program counts its allocation. A stripped one has no names for its variables."""

from typing import TYPE_CHECKING

from ebpfprof.worker.jobs.sites import FindSites, Sites

if TYPE_CHECKING:
    from ebpfprof.worker.elf.file import ElfFile
    from ebpfprof.worker.symbolize.sources import SymbolSources

TOTAL_ALLOCATED = "runtime.gcController.totalAlloc"


class FindGoCollector(FindSites):
    def search(self, elf: "ElfFile", sources: "SymbolSources") -> Sites:
        from ebpfprof.arch.x86_64.sites.operands import operands

        sites = super().search(elf, sources)
        if found := sources.find("runtime.(*mcache).allocLarge"):
            counters = operands(elf, found.address, found.size).counters
            if len(counters) == 1:
                sites.symbols[TOTAL_ALLOCATED] = counters[0]
        return sites
