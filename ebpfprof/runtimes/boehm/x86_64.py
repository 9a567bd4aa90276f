"""Finds the Boehm collector's static functions and its variables, in a stripped library too."""

import iced_x86 as iced
import msgspec

from ebpfprof.arch.x86_64.listing import Listing, displacements
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.hooks import Hooks
from ebpfprof.worker.jobs.sites import FindSites, Sites
from ebpfprof.worker.symbolize.sources import SymbolSources

_STATIC = ("GC_try_to_collect_inner", "GC_stopped_mark", "GC_finish_collection")
_GETTERS = ("GC_get_gc_no", "GC_get_total_bytes", "GC_get_heap_size")
_REACH = 1 << 19
# Of `bottom_index` in include/private/gc_hdrs.h, as boehm.h expects them: key and hash_link.
_INDEX_MEMBERS = {0x2010, 0x2018}


class BoehmOnX86(Hooks):
    def find_sites(self, job: FindSites, elf: ElfFile, sources: SymbolSources) -> Sites:
        listing = Listing(elf, sources)
        job = msgspec.structs.replace(job, addresses=_collector_functions(listing))
        sites = job.search(elf, sources)
        sites.symbols.update(_numbers(listing))
        return sites


HOOKS = BoehmOnX86()


def _collector_functions(listing: Listing) -> dict[str, int]:
    """All three report their progress to one callback, and the first calls the others."""
    named = {name: listing.address(name) for name in _STATIC}
    if all(named.values()):
        return named
    getter = listing.address("GC_get_on_collection_event")
    words = [
        each.ip_rel_memory_address
        for each in listing.function(getter)
        if each.is_ip_rel_memory_operand and each.memory_size == iced.MemorySize.UINT64
    ]
    readers = listing.readers(words[0], getter, _REACH) if words else {}
    for function in readers:
        phases = sorted(readers.keys() & listing.callees(function), key=lambda f: -readers[f])
        # Marking also reports that it stops and starts the world.
        if len(phases) == 2 and readers[phases[0]] > readers[phases[1]]:
            return dict(zip(_STATIC, (function, *phases), strict=True))
    return {}


def _numbers(listing: Listing) -> dict[str, int]:
    """Each getter's terms, as `GETTER.N.sign`, `.base` and `.offset`, and where the marks are."""
    found = {
        f"{getter}.{index}.{part}": value
        for getter in _GETTERS
        for index, load in enumerate(listing.summed_words(getter) or ())
        for part, value in load._asdict().items()
        if value is not None
    }
    code = listing.function(listing.address("GC_is_marked"))
    indexed = [each for each in code if each.memory_index and each.mnemonic != iced.Mnemonic.NOP]
    if (
        len(indexed) == 3
        and set(displacements(code)) >= _INDEX_MEMBERS
        and indexed[2].mnemonic == iced.Mnemonic.MOVSX  # A byte for each mark, not a bit.
        and "GC_get_heap_size.0.offset" in found
    ):
        found["top_index"] = indexed[0].memory_displacement
        found["marks"] = indexed[2].memory_displacement
    return found
