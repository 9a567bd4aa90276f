"""The names of frames, as columns. Stored apart from the stacks, so better ones can follow."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, count, islice
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.recording.blocks import unpack_columns
from ebpfprof.recording.model import Names


class NameColumns(NamedTuple):
    modules: I64
    sources: I64
    """For each of `modules`, a `NameSource`."""
    frames: I64
    lengths: I64
    """For each of `frames`, how many symbols it has. The other columns have a row per symbol."""
    functions: I64
    files: I64
    lines: I64
    named: I64
    start_lines: I64
    full_names: I64
    block_uses: I64


_REQUIRED_COLUMNS = NameColumns._fields.index("start_lines")


def unpack_names(block: bytes) -> NameColumns:
    """The columns that a block of an earlier release lacks are zero."""
    columns = unpack_columns(block, _REQUIRED_COLUMNS, len(NameColumns._fields))
    lacking = len(NameColumns._fields) - len(columns)
    return NameColumns(*columns, *[np.zeros_like(columns[-1])] * lacking)


class StringNumbers:
    """Numbers strings in the order that they come. None is 0."""

    def __init__(self, first: int = 1) -> None:
        self._numbers: defaultdict[str | None, int] = defaultdict(count(first).__next__, {None: 0})
        self._taken = 1

    @property
    def added(self) -> int:
        return len(self._numbers) - 1

    def number(self, strings: Sequence[str | None]) -> I64:
        return np.fromiter(map(self._numbers.__getitem__, strings), np.int64, len(strings))

    def take_new(self) -> list[str]:
        """The strings that were first seen since the last call."""
        new = list(islice(reversed(self._numbers), len(self._numbers) - self._taken))
        self._taken = len(self._numbers)
        return [string or "" for string in reversed(new)]


def to_columns(records: Sequence[Names], strings: StringNumbers) -> NameColumns:
    per_frame = list(chain.from_iterable(names.symbols for names in records))
    symbols = list(chain.from_iterable(per_frame))
    return NameColumns(
        modules=np.array([names.module for names in records], np.int64),
        sources=np.array([names.source for names in records], np.int64),
        frames=np.concatenate([names.frames for names in records]).astype(np.int64),
        lengths=np.fromiter(map(len, per_frame), np.int64, len(per_frame)),
        functions=strings.number(list(map(attrgetter("function"), symbols))),
        files=strings.number(list(map(attrgetter("file"), symbols))),
        lines=np.array([(symbol.line or 0) & 0xFFFFFFFF for symbol in symbols], np.int64),
        named=np.fromiter(map(attrgetter("named"), symbols), np.int64, len(symbols)),
        start_lines=np.array([(s.start_line or 0) & 0xFFFFFFFF for s in symbols], np.int64),
        full_names=strings.number(list(map(attrgetter("full_name"), symbols))),
        block_uses=np.fromiter(map(attrgetter("block_use"), symbols), np.int64, len(symbols)),
    )
