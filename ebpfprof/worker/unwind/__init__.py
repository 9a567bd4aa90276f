"""Unwind tables for one ELF file."""

from collections.abc import Callable, Iterable

import numpy as np

from ebpfprof.arch.x86_64.unwind.stubs import add_libc_trampolines
from ebpfprof.arch.x86_64.unwind.synthesis import add_synthesised
from ebpfprof.common.arrays import U64
from ebpfprof.common.unwind_rules import UnwindTable
from ebpfprof.runtimes.go.worker.unwind import add_go
from ebpfprof.runtimes.ocaml.worker import correct_ocaml
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.unwind import entries
from ebpfprof.worker.unwind.cfi import add_cfi
from ebpfprof.worker.unwind.coroutines import mark_coroutine_roots
from ebpfprof.worker.unwind.table import TableBuilder

RowSource = Callable[[TableBuilder, ElfFile], None]
"""Adds rows for code that has no CFI, from a runtime's own tables for example."""


def unwind_table(
    elf: ElfFile, debug: ElfFile | None = None, sources: Iterable[RowSource] = ()
) -> UnwindTable:
    """Rows from .eh_frame, Go's tables, `sources`, .debug_frame, then the machine code itself."""
    code = entries.code_segments(elf.segments)
    builder = TableBuilder(code[0].address if code else 0)
    add_libc_trampolines(builder, elf)
    add_cfi(builder, entries.eh_frame(elf))
    correct_ocaml(builder, elf)
    mark_coroutine_roots(builder, elf, debug)
    add_go(builder, elf)
    for source in sources:
        source(builder, elf)
    add_cfi(builder, entries.debug_frame(elf, debug))
    add_synthesised(builder, elf, debug)
    return builder.finish()


def function_ranges(elf: ElfFile, debug: ElfFile | None = None) -> tuple[U64, U64]:
    """The starts and ends of the FDEs: sorted, and disjoint."""
    starts = ends = np.zeros(0, np.int64)
    for section in filter(None, (entries.eh_frame(elf), entries.debug_frame(elf, debug))):
        starts = np.append(starts, section.fdes["start"])
        ends = np.append(ends, section.fdes["end"])
    starts, firsts = np.unique(starts, return_index=True)
    ends = ends[firsts]
    ends[:-1] = np.minimum(ends[:-1], starts[1:])
    return starts.astype(np.uint64), ends.astype(np.uint64)
