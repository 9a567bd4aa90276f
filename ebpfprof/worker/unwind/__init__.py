"""Unwind tables for one ELF file."""

import numpy as np

from ebpfprof.arch.x86_64.unwind.stubs import add_libc_trampolines
from ebpfprof.arch.x86_64.unwind.synthesis import add_synthesised
from ebpfprof.common.arrays import U64
from ebpfprof.common.unwind_rules import UnwindTable
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.hooks import all_hooks
from ebpfprof.worker.unwind import entries
from ebpfprof.worker.unwind.cfi import add_cfi
from ebpfprof.worker.unwind.coroutines import mark_coroutine_roots
from ebpfprof.worker.unwind.table import TableBuilder


def unwind_table(elf: ElfFile, debug: ElfFile | None = None) -> UnwindTable:
    """Rows from .eh_frame, the runtimes' own tables, .debug_frame, then the machine code itself."""
    code = entries.code_segments(elf.segments)
    builder = TableBuilder(code[0].address if code else 0)
    add_libc_trampolines(builder, elf)
    add_cfi(builder, entries.eh_frame(elf))
    for hooks in all_hooks().values():
        hooks.add_unwind_rows(builder, elf, debug)
    mark_coroutine_roots(builder, elf)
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
