"""Where probes go in an OCaml program, and how its domain state is laid out."""

import re
from collections.abc import Sequence

import numpy as np

from ebpfprof.worker.jobs.sites import FindSites, Sites

DOMAIN_FIELD = "domain_field_caml_"
VERSION_PARTS = ("version_major", "version_minor", "version_patch")

_SYMBOL = np.dtype([("name", "<u4"), ("info", "<u2"), ("section", "<u2"), ("value", "<u8", 2)])
_ABSOLUTE = 0xFFF1
_MAX_FIELDS = 4096
_MAX_DATA = 64 << 20
# Sys.ocaml_version: the header of a short string, and its text.
_VERSION = re.compile(rb"\xfc[\x07\x0b\x0f]\0{6}([45])\.(\d\d?)\.(\d)[\0+~]")


class FindOCaml(FindSites):
    """The runtime's assembly leaves each field's index behind, as an absolute symbol."""

    def run(self, files: Sequence[int]) -> Sites:
        from ebpfprof.binary.elf import ElfFile
        from ebpfprof.binary.names.sources import Sources
        from ebpfprof.binary.sites.listing import Listing, displacements

        sites, elf = super().run(files), ElfFile(files[0])
        table, strings = map(elf.section_header, (".symtab", ".strtab"))
        if table and strings:
            raw, names = elf.contents(table), elf.contents(strings)
            symbols = np.frombuffer(raw, _SYMBOL, len(raw) // _SYMBOL.itemsize)
            small = (symbols["section"] == _ABSOLUTE) & (symbols["value"][:, 0] < _MAX_FIELDS)
            for start, _, _, (index, _) in symbols[small & (symbols["info"] == 0)][:_MAX_FIELDS]:
                name = names[start : start + 80].partition(b"\0")[0].decode(errors="replace")
                if name.startswith(DOMAIN_FIELD):
                    sites.symbols[name] = int(index)
        data = elf.section_header(".data")
        if data and data.size < _MAX_DATA and (version := _VERSION.search(elf.contents(data))):
            sites.symbols.update(zip(VERSION_PARTS, map(int, version.groups()), strict=True))
        listing = Listing(elf, Sources.of(elf, files[1:]))
        if sizes := displacements(listing.function(listing.address("caml_heap_size"))):
            sites.symbols["heap_stats"] = min(sizes)
        return sites
