"""Finds the machine code that no row covers yet, and the symbols that start functions in it."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ebpfprof.arch.x86_64 import disassembly as x86_64
from ebpfprof.common.arrays import I64, Bools
from ebpfprof.worker.elf.file import BadBinary, ElfFile
from ebpfprof.worker.elf.records import SYMBOL, records
from ebpfprof.worker.hooks import ask_runtimes
from ebpfprof.worker.symbolize.symbol_table import SymbolKind
from ebpfprof.worker.unwind.table import TableBuilder

MAX_GAPS = 1 << 14
MAX_BYTES = 16 << 20
MAX_PADDING = 4096
MAX_SYMBOL_TABLE = 64 << 20
MAX_STARTS = 1 << 16
MAX_FOREIGN_GAP = 1 << 16
"""In a binary with a runtime's own calling convention, a larger gap is that runtime's code."""


class Gap(NamedTuple):
    start: int
    code: bytes
    section: str
    """Empty without section headers."""

    @property
    def end(self) -> int:
        return self.start + len(self.code)

    def past_padding(self, address: int) -> int:
        at = address - self.start
        padding = x86_64.PADDING.match(self.code, at, at + MAX_PADDING)
        return self.start + padding.end() if padding else address


def find_gaps(builder: TableBuilder, elf: ElfFile) -> list[Gap]:
    """In order, without those that only hold padding."""
    own_convention = ask_runtimes(lambda hooks: hooks.argument_registers(elf))
    gaps: list[Gap] = []
    room, reads = MAX_BYTES, MAX_GAPS
    for name, low, high in elf.code_ranges():
        starts, ends = builder.gaps(max(low, gaps[-1].end) if gaps else low, high)
        keep = ~_is_alignment(elf, starts, ends)
        for start, end in zip(starts[keep][:reads].tolist(), ends[keep].tolist(), strict=False):
            reads -= 1
            if not (own_convention and end - start > MAX_FOREIGN_GAP):
                gap = Gap(start, elf.read(start, min(end - start, room)), name)
                room -= len(gap.code)
                if gap.past_padding(start) < gap.end:
                    gaps.append(gap)
    return gaps


def function_starts(files: list[ElfFile], gaps: list[Gap]) -> list[int]:
    bounds = np.array([(gap.start, gap.end) for gap in gaps], np.uint64).ravel()
    starts: set[int] = set()
    for file in files:
        tables = [s for s in file.sections if s.type in ("SHT_SYMTAB", "SHT_DYNSYM")]
        for table in tables[:2]:
            if table.size > MAX_SYMBOL_TABLE or table.link >= len(file.sections):
                continue
            with suppress(BadBinary):
                symbols = records(file.read_at(table.offset, table.size), SYMBOL)
                kinds = symbols["info"] & 15
                wanted = (kinds == SymbolKind.FUNCTION) | (kinds == SymbolKind.INDIRECT_FUNCTION)
                wanted &= bounds.searchsorted(symbols["address"], "right") % 2 == 1
                names = file.sections[table.link]
                for name, *_, address, _ in symbols[wanted][:MAX_STARTS].tolist():
                    text = file.read_at(names.offset + name, max(min(names.size - name, 1024), 0))
                    # The part of a function that the compiler moved away is entered by a jump.
                    if b".cold" not in text.partition(b"\0")[0]:
                        starts.add(address)
    return sorted(starts)


def _is_alignment(elf: ElfFile, starts: I64, ends: I64) -> Bools:
    """Nearly every function is followed by padding. These gaps are too many to read one by one."""
    small: Bools = (ends - starts < x86_64.CODE_ALIGNMENT) & (ends % x86_64.CODE_ALIGNMENT == 0)
    which = np.flatnonzero(small)
    if len(which) == 0 or ends[-1] - starts[0] > MAX_BYTES // 4:
        return small
    code = np.frombuffer(elf.read(int(starts[0]), int(ends[-1] - starts[0]) + 1), np.uint8)
    if len(code):
        first, second = (code.take(starts[which] - starts[0] + n, mode="clip") for n in (0, 1))
        system_call = (first == x86_64.SYSTEM_CALL[0]) & (second == x86_64.SYSTEM_CALL[1])
        small[which] = np.isin(first, list(x86_64.PADDING_FIRST_BYTES)) & ~system_call
    return small
