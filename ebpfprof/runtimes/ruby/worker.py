"""Decodes CRuby's line tables. One may be cut short: past its end no line is known."""

from collections.abc import Iterator

from ebpfprof.common.symbols import Symbol
from ebpfprof.worker.hooks import Hooks
from ebpfprof.worker.jobs.code import CodeObject, LineAt, Positions, by_line_table

_ENTRY_BYTES = 12
_DIRECT_POSITIONS = 54
_BLOCK_BYTES = 80


class RubyHooks(Hooks):
    def symbolize_code(self, series: str, code: CodeObject, at: Positions) -> Iterator[Symbol]:
        return by_line_table(code, at, _decode_lines(code.lines, code.line_index))


def _decode_lines(table: bytes, index: bytes) -> LineAt:
    """The index has a bit for each position at which an entry starts, and their counts: iseq.c."""

    def number(data: bytes, at: int, size: int) -> int:
        return int.from_bytes(data[at : at + size], "little") if 0 <= at <= len(data) - size else 0

    def rank(position: int) -> int:
        if len(table) == _ENTRY_BYTES:
            return 1
        if position < _DIRECT_POSITIONS:
            return number(index, position // 9 * 8, 8) >> position % 9 * 7 & 127
        block, bit = divmod(position - _DIRECT_POSITIONS, 512)
        at = 48 + block * _BLOCK_BYTES
        if at + _BLOCK_BYTES > len(index):
            return 0
        return number(index, at, 4) + (number(index, at + 16, 64) & (2 << bit) - 1).bit_count()

    return lambda position: number(table, (rank(position) - 1) * _ENTRY_BYTES, 4) or None
