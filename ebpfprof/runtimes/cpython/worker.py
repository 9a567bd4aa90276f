"""Decodes CPython's line tables, and ends each greenlet's stack at its first frame.

A line table may be cut short: past its end no line is known.
"""

import bisect
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from ebpfprof.common.symbols import Symbol
from ebpfprof.worker.elf.file import MAX_ADDRESS, ElfFile
from ebpfprof.worker.elf.records import dynamic_strings
from ebpfprof.worker.hooks import Hooks
from ebpfprof.worker.jobs.code import CodeObject, LineAt, Positions, by_line_table
from ebpfprof.worker.symbolize.sources import SymbolSources
from ebpfprof.worker.unwind.table import ROOT, TableBuilder

_MAX_PARTS = 16

# Greenlets take turns on the thread's stack, so the frames above one's first are another's. The
# first name that a build has counts: g_initialstub also runs briefly in the parent.
_GREENLET_STARTS = (
    b"_ZN8greenlet12UserGreenlet15inner_bootstrap",
    b"_ZN8greenlet12UserGreenlet13g_initialstub",
    b"g_initialstub",
)


class PythonHooks(Hooks):
    def add_unwind_rows(self, builder: TableBuilder, elf: ElfFile, debug: ElfFile | None) -> None:
        if b"PyInit__greenlet\0" not in dynamic_strings(elf):
            return
        tables = list(SymbolSources([elf, debug] if debug else [elf]).tables())
        for name in _GREENLET_STARTS:
            found = (part for table in tables for _, part in table.functions_with(name, False))
            if parts := set(islice(found, _MAX_PARTS)):
                rows = [(at, at + size, ROOT) for at, size, _ in parts if at + size < MAX_ADDRESS]
                builder.add_ranges(rows, on_top=True)
                return

    def symbolize_code(self, series: str, code: CodeObject, at: Positions) -> Iterator[Symbol]:
        lines = lines_310 if series == "3.10" else lines_311
        return by_line_table(code, at, lines(code.lines, code.first_line))


HOOKS = PythonHooks()


def _by_ranges(ranges: Iterator[tuple[int, int | None]]) -> LineAt:
    """From each range's length and line."""
    ends: list[int] = [0]
    lines: list[int | None] = [None]
    with suppress(IndexError):
        for length, line in ranges:
            ends.append(ends[-1] + length)
            lines.append(line)
    lines.append(None)
    return lambda index: lines[bisect.bisect_right(ends, index)]


def lines_310(table: bytes, line: int) -> LineAt:
    """Pairs of a length in bytes and a change of line: Objects/lnotab_notes.txt."""

    def ranges(line: int) -> Iterator[tuple[int, int | None]]:
        for length, change in zip(table[::2], memoryview(table).cast("b")[1::2], strict=False):
            line += 0 if change == -128 else change
            yield length // 2, None if change == -128 else line

    return _by_ranges(ranges(line))


def lines_311(table: bytes, line: int) -> LineAt:
    """Entries start with a byte whose top bit is set: InternalDocs/code_objects.md."""

    def ranges(line: int) -> Iterator[tuple[int, int | None]]:
        for at, first in enumerate(table):
            if first & 0x80:
                form = first >> 3 & 15
                if form in (13, 14):
                    line += _signed_varint(table, at + 1)
                elif form in (11, 12):
                    line += form - 10
                yield (first & 7) + 1, None if form == 15 else line

    return _by_ranges(ranges(line))


def _signed_varint(table: bytes, at: int) -> int:
    value = 0
    for group in range(6):
        value |= (table[at + group] & 63) << 6 * group
        if not table[at + group] & 64:
            break
    return -(value >> 1) if value & 1 else value >> 1
