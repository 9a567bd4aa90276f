"""An allocator's probe sites, and the GOT slots that show which allocator a binary calls."""

from typing import TYPE_CHECKING

from msgspec import field

from ebpfprof.worker.jobs.sites import FindSites, Sites

if TYPE_CHECKING:
    from ebpfprof.worker.elf.file import ElfFile
    from ebpfprof.worker.symbolize.sources import SymbolSources

MALLOC, NEW, NEW_ARRAY = "malloc", "_Znwm", "_Znam"
SERVES_ITSELF = "serves itself"
"""A key in `Sites.symbols`: one of the `forwarders` allocates by itself on some path."""
HIDES_NEW = "hides new"
"""Likewise if it is stripped C++ code with a `new` that is not imported, nor the standard one."""
_BAD_ALLOC = b"St9bad_alloc\0"
"""The name in the type information of the exception that `new` throws."""


def slot_of(function: str) -> str:
    """The symbol for the place where the loader puts the function's address."""
    return f"{function}@got"


class FindAllocator(FindSites):
    imports: list[str] = field(default_factory=list)
    """Functions whose slots in the GOT are wanted."""
    forwarders: list[str] = field(default_factory=list)
    """Those of `functions` that may only pass their calls on, to others of `results`."""

    def search(self, elf: "ElfFile", sources: "SymbolSources") -> Sites:
        from ebpfprof.worker.elf.file import unless_corrupt
        from ebpfprof.worker.sites.forwarding import Forwarding, has_standard_new
        from ebpfprof.worker.symbolize.plt import Plt

        sites, plt = super().search(elf, sources), Plt(elf, sources)
        for name in self.imports:
            if slots := unless_corrupt(plt.slots_for, name):
                sites.symbols[slot_of(name)] = slots[0]
        if suspects := [f for f in sites.functions if f.names[0] in self.forwarders]:
            forwarding = Forwarding(elf, sources, self.results)
            if not all(forwarding.forwards(function.address) for function in suspects):
                sites.symbols[SERVES_ITSELF] = 1
        elif not sites.has_symtab and not sites.symbols.keys() & map(slot_of, (NEW, NEW_ARRAY)):
            texts = (unless_corrupt(elf.section, name) for name in (".dynstr", ".rodata"))
            throws = any(section and _BAD_ALLOC in section.data for section in texts)
            if throws and not unless_corrupt(has_standard_new, elf, sources):
                sites.symbols[HIDES_NEW] = 1
        return sites
