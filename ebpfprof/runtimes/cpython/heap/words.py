"""Reads many short runs of words with few system calls."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ebpfprof.arch import ABI
from ebpfprof.common.arrays import I64, Bools, batches, ranges, runs
from ebpfprof.worker.snapshot.memory import Memory

NOTHING: I64 = np.zeros(0, np.int64)
_NEAR_BYTES = 1 << 15
"""A gap that is cheaper to read than to skip."""
_WINDOW_BITS = 20
_LONGEST_RUN = 3 << 14
"""In words. Longer ones are cut, at a whole number of a dict's or a set's entries."""


class Run(NamedTuple):
    """A batch of the words of several runs."""

    numbers: I64
    """Of the run that each word is in."""
    places: I64
    """Of each word in its run."""
    words: I64

    def only(self, chosen: Bools) -> "Run":
        places = np.flatnonzero(chosen)
        return Run(self.numbers[places], self.places[places], self.words[places])


def could_point(words: I64) -> Bools:
    flags: Bools = (words - 0x10000).view(np.uint64) < ABI.user_space_end
    return flags


def mapped_words(memory: Memory, starts: I64) -> I64:
    """How many words lie between each address and the end of the memory that it is in."""
    low, high = np.array([region[:2] for region in memory.regions if region.readable]).T
    apart = np.append(low[1:] != high[:-1], True)
    low, high = low[np.roll(apart, 1)], high[apart]
    found = low.searchsorted(starts, "right") - 1
    return np.where((found >= 0) & (starts % 8 == 0), (high[found] - starts).clip(0) >> 3, 0)


def read_runs(memory: Memory, starts: I64, counts: I64) -> Iterator[Run]:
    """The words of each run, in the order of their addresses. Neither argument is trusted."""
    numbers = np.flatnonzero((counts > 0) & could_point(starts) & (starts & 7 == 0))
    numbers = numbers[starts[numbers].argsort(kind="stable")]
    starts, counts, skipped = starts[numbers], counts[numbers], np.zeros(len(numbers), np.int64)
    if counts.max(initial=0) > _LONGEST_RUN:
        counts = np.where(counts <= mapped_words(memory, starts), counts, 0)
        # True runs do not overlap, and so all of them together cannot be longer than the memory.
        counts[(counts > _LONGEST_RUN) & (np.append(starts[1:], 1 << 62) < starts + 8 * counts)] = 0
        cuts = -(-counts // _LONGEST_RUN)
        skipped = ranges(np.zeros(len(cuts), np.int64), cuts) * _LONGEST_RUN
        numbers, starts = numbers.repeat(cuts), starts.repeat(cuts) + 8 * skipped
        counts = np.minimum(counts.repeat(cuts) - skipped, _LONGEST_RUN)
    for part in batches(counts, 1 << 16):
        lengths = counts[part]
        places = ranges(skipped[part], lengths)
        slots = (starts[part] - 8 * skipped[part]).repeat(lengths) + 8 * places
        words = _read(memory, starts[part], lengths, slots)
        yield Run(numbers[part].repeat(lengths), places, words)


def read_rows(memory: Memory, starts: I64, width: int) -> I64:
    """A row of words for each address."""
    rows = np.zeros((len(starts), width), np.int64)
    numbers = np.flatnonzero(could_point(starts) & (starts & 7 == 0))
    numbers = numbers[starts[numbers].argsort(kind="stable")]
    starts = starts[numbers]
    for near in _neighbours(starts, starts):
        offsets = (starts[near] - starts[near.start]) >> 3
        words = memory.read(starts[near.start], 8 * (offsets[-1] + width))
        windows = np.ndarray((offsets[-1] + 1, width), np.int64, words, strides=(8, 8))
        rows[numbers[near]] = windows[offsets]
    return rows


def read_words(memory: Memory, addresses: I64) -> I64:
    return read_rows(memory, addresses, 1)[:, 0]


def _read(memory: Memory, starts: I64, counts: I64, slots: I64) -> I64:
    words, ends, after = np.empty(len(slots), np.int64), starts + 8 * counts, counts.cumsum()
    for near in _neighbours(starts, ends):
        start = starts[near].min()
        own = slice(after[near.start] - counts[near.start], after[near.stop - 1])
        data = memory.array(start, (ends[near].max() - start) >> 3, np.int64)
        words[own] = data[(slots[own] - start) >> 3]
    return words


def _neighbours(starts: I64, ends: I64) -> Iterator[slice]:
    apart = np.zeros(len(starts), np.int64)
    apart[1:] = starts[1:] - ends[:-1] > _NEAR_BYTES
    return runs(apart.cumsum() + (starts >> _WINDOW_BITS))
