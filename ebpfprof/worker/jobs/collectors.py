"""Searches for the probe sites of garbage collectors that take more than their symbols."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from ebpfprof.worker.jobs.sites import FindSites, Sites

if TYPE_CHECKING:
    from ebpfprof.binary.sites.listing import Listing


def _listing(files: Sequence[int]) -> "Listing":
    from ebpfprof.binary.elf import ElfFile
    from ebpfprof.binary.names.sources import Sources
    from ebpfprof.binary.sites.listing import Listing

    elf = ElfFile(files[0])
    return Listing(elf, Sources.of(elf, files[1:]))


class FindBoehm(FindSites):
    def run(self, files: Sequence[int]) -> Sites:
        from ebpfprof.binary.sites import boehm

        listing = _listing(files)
        job = msgspec.structs.replace(self, addresses=boehm.collector_functions(listing))
        sites = FindSites.run(job, files)
        sites.symbols.update(boehm.numbers(listing))
        return sites


class FindRuby(FindSites):
    def run(self, files: Sequence[int]) -> Sites:
        from ebpfprof.binary.sites import ruby

        listing = _listing(files)
        modular = listing.address("rb_gc_get_objspace")
        job = self if modular else msgspec.structs.replace(self, addresses=ruby.slow_paths(listing))
        sites = FindSites.run(job, files)
        sites.symbols.update(ruby.numbers(listing))
        if modular:
            sites.markers.extend([*ruby.event_markers(listing), *ruby.cache_miss_markers(listing)])
        else:
            sites.markers.extend(ruby.pause_markers(listing))
        return sites
