"""Searches for the probe sites of garbage collectors that take more than their symbols."""

from typing import TYPE_CHECKING

import msgspec

from ebpfprof.worker.jobs.sites import FindSites, Sites

if TYPE_CHECKING:
    from ebpfprof.worker.elf.file import ElfFile
    from ebpfprof.worker.symbolize.sources import SymbolSources


class FindBoehm(FindSites):
    def search(self, elf: "ElfFile", sources: "SymbolSources") -> Sites:
        from ebpfprof.arch.x86_64.sites.listing import Listing
        from ebpfprof.runtimes.boehm import sites as boehm

        listing = Listing(elf, sources)
        job = msgspec.structs.replace(self, addresses=boehm.collector_functions(listing))
        sites = FindSites.search(job, elf, sources)
        sites.symbols.update(boehm.numbers(listing))
        return sites


class FindRuby(FindSites):
    def search(self, elf: "ElfFile", sources: "SymbolSources") -> Sites:
        from ebpfprof.arch.x86_64.sites.listing import Listing
        from ebpfprof.runtimes.ruby import sites as ruby

        listing = Listing(elf, sources)
        modular = listing.address("rb_gc_get_objspace")
        job = self if modular else msgspec.structs.replace(self, addresses=ruby.slow_paths(listing))
        sites = FindSites.search(job, elf, sources)
        sites.symbols.update(ruby.numbers(listing))
        if modular:
            sites.markers.extend([*ruby.event_markers(listing), *ruby.cache_miss_markers(listing)])
        else:
            sites.markers.extend(ruby.pause_markers(listing))
        return sites
