"""Decodes CPython's line tables. One may be cut short: past its end no line is known."""

import bisect
from collections.abc import Iterator
from contextlib import suppress

from ebpfprof.worker.jobs.code import LineAt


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
