"""Finds the words of containers' tables that are in use. The others may be stale."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.runtimes.cpython.heap import layout as at
from ebpfprof.runtimes.cpython.heap.layout import Layout
from ebpfprof.runtimes.cpython.heap.words import (
    NOTHING,
    Run,
    could_point,
    read_rows,
    read_runs,
    read_words,
)
from ebpfprof.worker.snapshot.memory import Memory

_MOST_ITEMS = 1 << 32
_MOST_SHARED_KEYS = 1 << 10
_BLOCK_ITEMS, _BLOCK_BYTES, _MOST_SPARE_BLOCKS = 64, 528, 16
_MOST_DEQUE_BLOCKS = 1 << 21


class Tables(NamedTuple):
    owners: I64
    """Indexes of the containers. One may have several tables."""
    blocks: I64
    starts: I64
    counts: I64
    """Of words."""
    hashes: tuple[int, int] | None = None
    """The length of an entry, and which of its words is a hash. An int's hash may be an address."""


class Entries(NamedTuple):
    """Of several dicts, each in its own order."""

    owners: I64
    keys: I64
    values: I64


class Containers:
    def __init__(self, memory: Memory, layout: Layout) -> None:
        self._memory, self._layout = memory, layout

    def words(self, tables: Tables) -> Iterator[Run]:
        """The references. Their numbers are those of the owners."""
        for run in read_runs(self._memory, tables.starts, tables.counts):
            kept = could_point(run.words)
            if tables.hashes:
                kept &= run.places % tables.hashes[0] != tables.hashes[1]
            numbers, places, words = run.only(kept)
            yield Run(tables.owners[numbers], places, words)

    def of_lists(self, lists: I64) -> list[Tables]:
        length, items, capacity = read_rows(self._memory, lists + at.LENGTH, 3).T
        counts = _sane(length) * (length <= capacity)
        return [Tables(np.arange(len(lists)), items, items, counts)]

    def of_sets(self, sets: I64) -> list[Tables]:
        mask, table = read_rows(self._memory, sets + at.SET_MASK, 2).T
        counts = 2 * _sane(mask + 1) * (mask & (mask + 1) == 0)
        return [Tables(np.arange(len(sets)), table, table, counts, (2, 1))]

    def of_dicts(self, dicts: I64) -> list[Tables]:
        keys, values = read_rows(self._memory, dicts + at.DICT_KEYS, 2).T
        starts, counts, widths = self._keys(keys)
        plain, hashed = (np.flatnonzero((values == 0) & (widths == width)) for width in (2, 3))
        split = np.flatnonzero(values)
        firsts, counts[split] = values[split], counts[split].clip(0, _MOST_SHARED_KEYS)
        if self._layout.minor >= 13:
            firsts = firsts + 8
        return [
            Tables(plain, keys[plain], starts[plain], 2 * counts[plain]),
            Tables(hashed, keys[hashed], starts[hashed], 3 * counts[hashed], (3, 0)),
            Tables(split, values[split], firsts, counts[split]),
        ]

    def of_instances(self, instances: I64) -> list[Tables]:
        """The attributes that are in no dict."""
        memory, layout = self._memory, self._layout
        types = read_words(memory, instances + at.TYPE)
        if layout.minor >= 13:
            starts = instances + read_words(memory, types + at.TYPE_SIZE) + 8
            counts = at.inline_values(read_words(memory, starts - 8))
        else:
            starts = self.untagged(read_words(memory, instances + layout.at["managed_values"]))
            counts = self.shared_counts(read_words(memory, types + layout.at["shared_keys"]))
        return [Tables(np.arange(len(instances)), starts, starts, counts)]

    def untagged(self, words: I64) -> I64:
        """In 3.12 one word points to an instance's dict or, if it is odd, to its values."""
        return words if self._layout.minor == 11 else (words + 1) * (words & 1)

    def shared_counts(self, keys: I64) -> I64:
        """How many values go with each of these tables of keys."""
        distinct, places = np.unique(keys, return_inverse=True)
        counts: I64 = self._keys(distinct)[1].clip(0, _MOST_SHARED_KEYS)[places]
        return counts

    def of_deques(self, deques: I64) -> list[Tables]:
        rows = read_rows(self._memory, deques + at.LENGTH, 8 + _MOST_SPARE_BLOCKS)
        length, last = _sane(rows[:, 0]), rows[:, 2]
        after = (rows[:, 4] + 1).clip(0, _BLOCK_ITEMS)
        counts = np.minimum(length, after)
        found = [Tables(np.arange(len(deques)), last, last + 8 + 8 * (after - counts), counts)]
        # A queue loses its blocks on the left, so the walk starts on the right.
        more, seen = list[tuple[int, int, int]](), set[int]()
        for owner in np.flatnonzero(length > counts).tolist():
            block, left = int(last[owner]), int(length[owner] - counts[owner])
            while left > 0 and len(seen) < _MOST_DEQUE_BLOCKS:
                if not (block := self._memory.word(block)) or block in seen:
                    break
                seen.add(block)
                more.append((owner, block, min(left, _BLOCK_ITEMS)))
                left -= _BLOCK_ITEMS
        owners, blocks, counts = np.array(more, np.int64).reshape(-1, 3).T
        found.append(Tables(owners, blocks, blocks + _BLOCK_BYTES - 8 - 8 * counts, counts))
        if self._layout.minor >= 11:
            owners, spare = np.nonzero(np.arange(_MOST_SPARE_BLOCKS) < rows[:, 7:8])
            blocks = rows[owners, 8 + spare]
            found.append(Tables(owners, blocks, blocks + _BLOCK_BYTES - 8, 0 * blocks))
        return found

    def entries(self, dicts: I64) -> Entries:
        """For dicts of attributes, which are few or short."""
        keys, values = read_rows(self._memory, dicts + at.DICT_KEYS, 2).T
        found = self.entries_of_keys(keys)
        split = np.flatnonzero(values[found.owners])
        owners = found.owners[split]
        slots = values[owners] + 8 * (split - found.owners.searchsorted(owners))
        found.values[split] = read_words(self._memory, slots + 8 * (self._layout.minor >= 13))
        present = (found.keys != 0) & (found.values != 0)
        return Entries(*(column[present] for column in found))

    def entries_of_keys(self, keys: I64) -> Entries:
        """With the deleted ones, which are zero."""
        starts, counts, widths = self._keys(keys)
        found = [Run(NOTHING, NOTHING, NOTHING)]
        for run in read_runs(self._memory, starts, counts * widths):
            width = widths[run.numbers]
            found.append(run.only(run.places % width >= width - 2))
        owners, _, words = map(np.concatenate, zip(*found, strict=True))
        order = owners[::2].argsort(kind="stable")
        return Entries(owners[::2][order], words[::2][order], words[1::2][order])

    def _keys(self, keys: I64) -> tuple[I64, I64, I64]:
        """Where the entries start, how many there are, and how many words each has."""
        rows = read_rows(self._memory, keys, 5)
        offsets, counts, widths = key_entries(self._layout.minor, rows.T.__getitem__)
        return keys + offsets, counts, widths


def key_entries(minor: int, word: Callable[[int], I64]) -> tuple[I64, I64, I64]:
    """From the words of tables of keys: the offset, the number and the width of their entries."""
    if minor == 10:
        slots, counts = _sane(word(1)), _sane(word(4))
        indexes = slots << (slots > 0xFF).astype(np.int64) + (slots > 0xFFFF)
        return 40 + indexes, counts * (counts <= slots), np.full(len(slots), 3)
    shape, counts = word(1), _sane(word(3))
    slots, indexes = (1 << np.minimum(shape >> shift & 0xFF, 40) for shift in (0, 8))
    return 32 + indexes, counts * (counts <= slots), np.where(shape >> 16 & 0xFF, 2, 3)


def _sane(counts: I64) -> I64:
    return np.where(counts.view(np.uint64) < _MOST_ITEMS, counts, 0)
