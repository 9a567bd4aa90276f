"""The line tables of interpreters. A table may be cut short: past its end no line is known."""

import bisect
from collections.abc import Callable, Iterator
from contextlib import suppress

LineAt = Callable[[int], int | None]
"""From the index of an instruction."""

_RUBY_ENTRY_BYTES = 12
_RUBY_DIRECT_POSITIONS = 54
_RUBY_BLOCK_BYTES = 80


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


def _python_310(table: bytes, _index: bytes, line: int) -> LineAt:
    """Pairs of a length in bytes and a change of line: Objects/lnotab_notes.txt."""

    def ranges(line: int) -> Iterator[tuple[int, int | None]]:
        for length, change in zip(table[::2], memoryview(table).cast("b")[1::2], strict=False):
            line += 0 if change == -128 else change
            yield length // 2, None if change == -128 else line

    return _by_ranges(ranges(line))


def _python_311(table: bytes, _index: bytes, line: int) -> LineAt:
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


def _ruby(table: bytes, index: bytes, _first_line: int) -> LineAt:
    """The index has a bit for each position at which an entry starts, and their counts: iseq.c."""

    def number(data: bytes, at: int, size: int) -> int:
        return int.from_bytes(data[at : at + size], "little") if 0 <= at <= len(data) - size else 0

    def rank(position: int) -> int:
        if len(table) == _RUBY_ENTRY_BYTES:
            return 1
        if position < _RUBY_DIRECT_POSITIONS:
            return number(index, position // 9 * 8, 8) >> position % 9 * 7 & 127
        block, bit = divmod(position - _RUBY_DIRECT_POSITIONS, 512)
        at = 48 + block * _RUBY_BLOCK_BYTES
        if at + _RUBY_BLOCK_BYTES > len(index):
            return 0
        return number(index, at, 4) + (number(index, at + 16, 64) & (2 << bit) - 1).bit_count()

    return lambda position: number(table, (rank(position) - 1) * _RUBY_ENTRY_BYTES, 4) or None


FORMATS: dict[str, Callable[[bytes, bytes, int], LineAt]] = {
    "python3.10": _python_310,
    "python3.11": _python_311,
    "ruby": _ruby,
}
