"""Unwind tables for one ELF file."""

from ebpfprof.arch.machine_code import machine_code
from ebpfprof.common.unwind_rules import UnwindTable
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.hooks import all_hooks
from ebpfprof.worker.unwind import entries
from ebpfprof.worker.unwind.cfi import add_cfi
from ebpfprof.worker.unwind.table import TableBuilder


def unwind_table(elf: ElfFile, debug: ElfFile | None = None) -> UnwindTable:
    """Rows from .eh_frame, the runtimes' own tables, .debug_frame, then the machine code itself."""
    code = elf.code_segments()
    builder = TableBuilder(code[0].address if code else 0)
    add_cfi(builder, entries.eh_frame(elf))
    for hooks in all_hooks().values():
        hooks.add_unwind_rows(builder, elf, debug)
    machine_code().correct_rows(builder, elf)
    add_cfi(builder, entries.debug_frame(elf, debug))
    machine_code().derive_rows(builder, elf, debug)
    return builder.finish()
