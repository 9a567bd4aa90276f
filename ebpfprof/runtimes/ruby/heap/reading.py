"""Reads many ranges at once, and the tables that CRuby keeps in them."""

from collections.abc import Iterator

import numpy as np

from ebpfprof.common.arrays import I64, batches, ranges
from ebpfprof.worker.snapshot.memory import PIECE_BYTES, Memory
from ebpfprof.worker.snapshot.spans import Spans

NOTHING = np.zeros(0, np.int64)
TABLE_WORDS = 7
"""Of an st_table."""
TABLE_BUFFERS = [3, 6]
"""Its pointers to its bins and its entries."""
ENTRY_WORDS = 3
DELETED_HASH = -1
_ROWS_AT_ONCE = 1 << 14
_BATCH_WORDS = 1 << 17
_NEAR_BYTES = 1 << 14
_SPARE_WORDS = 32
_LARGE_WORDS = 1 << 13
_MOST_REFRESHES = 3
_LEAST_BUDGET = 1 << 22


class Reader:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.exhausted = False
        """The lengths in the heap have added up to far more than the process has."""
        self._budget = _LEAST_BUDGET + memory.residency.anonymous.size // 2
        self._refreshes = 0
        self._mapped = self._readable()

    def structs(self, addresses: I64, words: int) -> I64:
        """A row for each address, of zeros if it cannot be read."""
        return self.memory.gather(addresses, (np.int64, (words,)))

    def copies(
        self, starts: I64, lengths: I64, batch: int = _BATCH_WORDS
    ) -> Iterator[tuple[I64, I64, I64]]:
        """Copies short ranges of words, a batch at a time. Yields the indexes of the ranges, the
        copy, and where each range starts in it."""
        order = starts.argsort()
        starts = starts[order]
        ends = np.maximum.accumulate(starts + 8 * lengths[order])
        first = np.ones(len(starts), np.bool_)
        first[1:] = (starts[1:] > ends[:-1] + _NEAR_BYTES) | (np.diff(starts // PIECE_BYTES) > 0)
        groups, borders = first.cumsum() - 1, np.append(np.flatnonzero(first), len(starts))
        lows = starts[first]
        sizes = (ends[borders[1:] - 1] - lows) // 8
        for some in batches(sizes, batch):
            places = sizes[some].cumsum() - sizes[some]
            words = np.zeros(sizes[some].sum() + _SPARE_WORDS, np.int64)
            data = words.view(np.uint8).data
            for low, size, place in np.column_stack([lows[some], sizes[some], places]).tolist():
                if size < _LARGE_WORDS:
                    data[8 * place : 8 * (place + size)] = self.memory.read(low, 8 * size)
                else:
                    self.memory.read_into(words[place : place + size], low)
            own = slice(borders[some.start], borders[some.stop])
            group = groups[own]
            yield order[own], words, places[group - some.start] + (starts[own] - lows[group]) // 8

    def row_batches(self, starts: I64, counts: I64, width: int) -> Iterator[tuple[I64, I64]]:
        """The rows of arrays, each with its array's index. Impossible arrays are left out."""
        arrays = self._possible(starts, counts, width)
        parts = (counts[arrays] - 1) // _ROWS_AT_ONCE + 1
        arrays, skipped = arrays.repeat(parts), ranges(np.zeros_like(parts), parts) * _ROWS_AT_ONCE
        lengths = np.minimum(counts[arrays] - skipped, _ROWS_AT_ONCE) * width
        for which, words, at in self.copies(starts[arrays] + 8 * width * skipped, lengths):
            for some in batches(lengths[which], _BATCH_WORDS):
                own = which[some]
                rows = words[ranges(at[some], lengths[own])].reshape(-1, width)
                yield arrays[own].repeat(lengths[own] // width), rows

    def rows(self, starts: I64, counts: I64, width: int) -> tuple[I64, I64]:
        found = [(NOTHING, NOTHING.reshape(0, width)), *self.row_batches(starts, counts, width)]
        return np.concatenate([each[0] for each in found]), np.vstack([each[1] for each in found])

    def values(self, starts: I64, counts: I64) -> tuple[I64, I64, I64]:
        """The words of arrays: the index of each one's array, its own index there, and itself."""
        arrays, rows = self.rows(starts, counts, 1)
        order = arrays.argsort(kind="stable")
        arrays = arrays[order]
        return arrays, np.arange(len(arrays)) - arrays.searchsorted(arrays), rows[order, 0]

    def entries(self, tables: I64) -> tuple[I64, I64, I64]:
        """Of st_tables: the index of each entry's table, its key and its value."""
        which, rows = self.rows(*entry_ranges(self.structs(tables, TABLE_WORDS)), ENTRY_WORDS)
        used = rows[:, 0] != DELETED_HASH
        return which[used], rows[used, 1], rows[used, 2]

    def items(self, tables: I64) -> tuple[I64, I64, I64]:
        """Of rb_id_tables: the index of each item's table, its ID's serial number and its value."""
        heads = self.structs(tables, 3)
        which, rows = self.rows(heads[:, 2], low_half(heads[:, 0]), 2)
        used = low_half(rows[:, 0]) != 0
        return which[used], low_half(rows[used, 0]), rows[used, 1]

    def _possible(self, starts: I64, counts: I64, width: int) -> I64:
        sane = (starts > 0) & (starts < 1 << 56) & (starts % 8 == 0) & (counts < 1 << 32)
        chosen = np.flatnonzero(sane & (counts > 0))
        starts, lengths = starts[chosen], counts[chosen] * width
        mapped = self._mapped.covered(starts, starts + 8 * lengths) == 8 * lengths
        # A large array that has just grown may lie in a mapping that is newer than the list.
        if (lengths[~mapped] >= _LARGE_WORDS).any() and self._refreshes < _MOST_REFRESHES:
            self._refreshes += 1
            self.memory.refresh()
            self._mapped = self._readable()
            mapped = self._mapped.covered(starts, starts + 8 * lengths) == 8 * lengths
        chosen, lengths = chosen[mapped], lengths[mapped]
        if lengths.sum() > self._budget:
            order = lengths.argsort()
            order = order[lengths[order].cumsum() <= self._budget // 2]
            chosen, lengths, self.exhausted = chosen[order], lengths[order], True
        self._budget -= int(lengths.sum())
        return np.asarray(chosen, np.int64)

    def _readable(self) -> Spans:
        return Spans.of(region[:2] for region in self.memory.regions if region.readable)


def entry_ranges(tables: I64) -> tuple[I64, I64]:
    """From the words of st_tables: where the entries in use start, and how many there are."""
    first, bound = tables[:, 4], tables[:, 5]
    sane = (first >= 0) & (first <= bound) & (bound <= 1 << np.minimum(tables[:, 0] & 0xFF, 32))
    return tables[:, 6] + 8 * ENTRY_WORDS * first, np.where(sane, bound - first, 0)


def low_half(words: I64) -> I64:
    return words & 0xFFFFFFFF


def one(value: int) -> I64:
    return np.array([value], np.int64)
