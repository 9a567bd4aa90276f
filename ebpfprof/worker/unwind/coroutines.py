"""Marks the first frames of coroutines where CFI claims that they have a caller.

The unwinder finds most such roots by itself: see review.h. These are the ones that it cannot,
because real return addresses may lie above them.
"""

from collections.abc import Iterator
from itertools import islice

from ebpfprof.arch.x86_64 import disassembly as x86_64
from ebpfprof.arch.x86_64.unwind.stubs import code_pieces
from ebpfprof.worker.elf.file import MAX_ADDRESS, ElfFile
from ebpfprof.worker.elf.records import DT_NEEDED, DT_SONAME, DT_STRTAB, dynamic_strings
from ebpfprof.worker.symbolize.sources import SymbolSources
from ebpfprof.worker.unwind.table import BEFORE_ROOT, ROOT, Range, TableBuilder

MAX_PARTS = 16

# Greenlets take turns on the thread's stack, so the frames above one's first are another's. The
# first name that a build has counts: g_initialstub also runs briefly in the parent.
_GREENLET_STARTS = (
    b"_ZN8greenlet12UserGreenlet15inner_bootstrap",
    b"_ZN8greenlet12UserGreenlet13g_initialstub",
    b"g_initialstub",
)


def mark_coroutine_roots(builder: TableBuilder, elf: ElfFile, debug: ElfFile | None) -> None:
    builder.add_ranges([*_makecontext(elf), *_greenlet(elf, debug)], on_top=True)


def _makecontext(elf: ElfFile) -> Iterator[Range]:
    """Its stack may be an array in another function's frame."""
    soname = elf.dynamic.get(DT_STRTAB, 0) + elf.dynamic.get(DT_SONAME, 0)
    if DT_NEEDED in elf.dynamic and elf.read(soname, 7) != b"libc.so":
        return
    for address, code in code_pieces(elf):
        if match := x86_64.START_CONTEXT.search(code):
            start = address + len(code[: match.start()].removesuffix(x86_64.BRANCH_TARGET))
            yield start - 1, start, BEFORE_ROOT
            yield start, address + match.end(), ROOT
            return


def _greenlet(elf: ElfFile, debug: ElfFile | None) -> Iterator[Range]:
    if b"PyInit__greenlet\0" not in dynamic_strings(elf):
        return
    tables = list(SymbolSources([elf, debug] if debug else [elf]).tables())
    for name in _GREENLET_STARTS:
        found = (part for table in tables for _, part in table.functions_with(name, False))
        if parts := set(islice(found, MAX_PARTS)):
            for address, size, _ in parts:
                if address + size < MAX_ADDRESS:
                    yield address, address + size, ROOT
            return
