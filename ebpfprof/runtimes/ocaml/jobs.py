"""Where probes go in an OCaml program, and how its domain state is laid out."""

import re
from typing import TYPE_CHECKING

from ebpfprof.worker.jobs.sites import FindSites, Sites

if TYPE_CHECKING:
    from ebpfprof.worker.elf.file import ElfFile
    from ebpfprof.worker.symbolize.sources import SymbolSources

DOMAIN_FIELD = "domain_field_caml_"
VERSION_PARTS = ("version_major", "version_minor", "version_patch")

_MAX_FIELDS = 4096
_MAX_DATA = 64 << 20
# Sys.ocaml_version: the header of a short string, and its text.
_VERSION = re.compile(rb"\xfc[\x07\x0b\x0f]\0{6}([45])\.(\d\d?)\.(\d)[\0+~]")


class FindOCaml(FindSites):
    """The runtime's assembly leaves each field's index behind, as an absolute symbol."""

    def search(self, elf: "ElfFile", sources: "SymbolSources") -> Sites:
        from ebpfprof.arch.x86_64.sites.listing import Listing, displacements
        from ebpfprof.worker.elf.records import SHN_ABS, SYMBOL, records, string_at

        sites = super().search(elf, sources)
        table, strings = map(elf.section_header, (".symtab", ".strtab"))
        if table and strings:
            symbols, names = records(elf.contents(table), SYMBOL), elf.contents(strings)
            small = (symbols["section"] == SHN_ABS) & (symbols["address"] < _MAX_FIELDS)
            local = symbols[small & (symbols["info"] == 0)][:_MAX_FIELDS]
            for start, index in local[["name", "address"]].tolist():
                name = string_at(names, start, 80)
                if name.startswith(DOMAIN_FIELD):
                    sites.symbols[name] = index
        data = elf.section_header(".data")
        if data and data.size < _MAX_DATA and (version := _VERSION.search(elf.contents(data))):
            sites.symbols.update(zip(VERSION_PARTS, map(int, version.groups()), strict=True))
        listing = Listing(elf, sources)
        if sizes := displacements(listing.function(listing.address("caml_heap_size"))):
            sites.symbols["heap_stats"] = min(sizes)
        return sites
