"""Finds the probe sites of the Boehm collector, which may be stripped."""

from typing import TYPE_CHECKING

import msgspec

from ebpfprof.worker.jobs.sites import FindSites, Sites

if TYPE_CHECKING:
    from ebpfprof.worker.elf.file import ElfFile
    from ebpfprof.worker.symbolize.sources import SymbolSources


class FindBoehm(FindSites):
    def search(self, elf: "ElfFile", sources: "SymbolSources") -> Sites:
        from ebpfprof.arch.x86_64.sites.listing import Listing
        from ebpfprof.runtimes.boehm import worker as boehm

        listing = Listing(elf, sources)
        job = msgspec.structs.replace(self, addresses=boehm.collector_functions(listing))
        sites = FindSites.search(job, elf, sources)
        sites.symbols.update(boehm.numbers(listing))
        return sites
