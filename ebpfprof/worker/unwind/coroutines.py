"""Marks the first frames of coroutines where CFI claims that they have a caller.

The unwinder finds most such roots by itself: see review.h. These are the ones that it cannot,
because real return addresses may lie above them.
"""

from collections.abc import Iterator

from ebpfprof.arch.x86_64 import disassembly as x86_64
from ebpfprof.arch.x86_64.unwind.stubs import code_pieces
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.unwind.table import BEFORE_ROOT, ROOT, Range, TableBuilder


def mark_coroutine_roots(builder: TableBuilder, elf: ElfFile) -> None:
    builder.add_ranges(list(_makecontext(elf)), on_top=True)


def _makecontext(elf: ElfFile) -> Iterator[Range]:
    """Its stack may be an array in another function's frame."""
    soname = elf.dynamic.get("DT_STRTAB", 0) + elf.dynamic.get("DT_SONAME", 0)
    if "DT_NEEDED" in elf.dynamic and elf.read(soname, 7) != b"libc.so":
        return
    for address, code in code_pieces(elf):
        if match := x86_64.START_CONTEXT.search(code):
            start = address + len(code[: match.start()].removesuffix(x86_64.BRANCH_TARGET))
            yield start - 1, start, BEFORE_ROOT
            yield start, address + match.end(), ROOT
            return
