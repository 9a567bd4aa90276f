"""Reads many short runs of words with few system calls."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ebpfprof.arch import ABI
from ebpfprof.common.arrays import I64, Bools, batches, ranges, runs
from ebpfprof.worker.snapshot.memory import Memory

NOTHING: I64 = np.zeros(0, np.int64)
_NEAR_BYTES = 1 << 17
"""A gap that is cheaper to read than to skip."""
_LOADED_BYTES = 1 << 21
_LONGEST_RUN = 3 << 14
"""In words. Longer ones are cut, at a whole number of a dict's or a set's entries."""


class Blocks(NamedTuple):
    """A copy of some ranges of memory."""

    addresses: I64
    sizes: I64
    words: I64
    places: I64
    """Where each starts among the words."""

    def field(self, chosen: I64, offsets: I64 | int) -> I64:
        values: I64 = self.words.take(self.places[chosen] + (offsets >> 3), mode="clip")
        return values


class Run(NamedTuple):
    """A batch of the words of several runs."""

    numbers: I64
    """Of the run that each word is in."""
    places: I64
    """Of each word in its run."""
    words: I64

    def only(self, chosen: Bools) -> "Run":
        places = chosen.nonzero()[0]
        return Run(self.numbers[places], self.places[places], self.words[places])


def could_point(words: I64) -> Bools:
    flags: Bools = (words - 0x10000).view(np.uint64) < ABI.user_space_end
    return flags


def among(values: I64, ordered: I64) -> Bools:
    if not len(ordered):
        return np.zeros(len(values), np.bool_)
    flags: Bools = ordered.take(ordered.searchsorted(values), mode="clip") == values
    return flags


def mapped_words(memory: Memory, starts: I64) -> I64:
    """How many words lie between each address and the end of the memory that it is in."""
    low, high = np.array([region[:2] for region in memory.regions if region.readable]).T
    apart = np.append(low[1:] != high[:-1], True)
    low, high = low[np.roll(apart, 1)], high[apart]
    found = low.searchsorted(starts, "right") - 1
    return np.where((found >= 0) & (starts % 8 == 0), (high[found] - starts).clip(0) >> 3, 0)


def load(memory: Memory, starts: I64, sizes: I64) -> Iterator[tuple[slice, Blocks]]:
    """Copies ranges, which are aligned and in ascending order, a batch at a time."""
    ends = np.maximum.accumulate(starts + (sizes + 7 & -8))
    apart, steps = np.zeros(len(starts), np.bool_), np.zeros(len(starts), np.int64)
    apart[1:] = starts[1:] - ends[:-1] > _NEAR_BYTES
    steps[1:] = np.where(apart[1:], ends[:-1], starts[1:]) - starts[:-1]
    offsets = steps.cumsum()
    for part in runs(offsets // _LOADED_BYTES):
        own, after = starts[part], ends[part]
        places = offsets[part] - offsets[part.start] >> 3
        words = np.zeros(places[-1] + (after[-1] - own[-1] >> 3), np.int64)
        breaks = (apart[part][1:].nonzero()[0] + 1).tolist()
        for first, stop in zip([0, *breaks], [*breaks, len(own)], strict=True):
            count = after[stop - 1] - own[first] >> 3
            memory.read_into(words[places[first] : places[first] + count], own[first])
        yield part, Blocks(own, sizes[part], words, places)


def read_runs(memory: Memory, starts: I64, counts: I64) -> Iterator[Run]:
    """The words of each run, in the order of their addresses. Neither argument is trusted."""
    numbers = _in_order(starts, counts > 0)
    starts, counts, skipped = starts[numbers], counts[numbers], np.zeros(len(numbers), np.int64)
    if counts.max(initial=0) > _LONGEST_RUN:
        counts = np.where(counts <= mapped_words(memory, starts), counts, 0)
        # True runs do not overlap, and so all of them together cannot be longer than the memory.
        counts[(counts > _LONGEST_RUN) & (np.append(starts[1:], 1 << 62) < starts + 8 * counts)] = 0
        cuts = -(-counts // _LONGEST_RUN)
        skipped = ranges(np.zeros(len(cuts), np.int64), cuts) * _LONGEST_RUN
        numbers, starts = numbers.repeat(cuts), starts.repeat(cuts) + 8 * skipped
        counts = np.minimum(counts.repeat(cuts) - skipped, _LONGEST_RUN)
    for part, blocks in load(memory, starts, 8 * counts):
        for some in batches(counts[part], 1 << 16):
            lengths = counts[part][some]
            places = ranges(skipped[part][some], lengths)
            words = blocks.words[ranges(blocks.places[some], lengths)]
            yield Run(numbers[part][some].repeat(lengths), places, words)


def read_rows(memory: Memory, starts: I64, width: int) -> I64:
    """A row of words for each address."""
    rows, numbers = np.zeros((len(starts), width), np.int64), _in_order(starts, True)
    for part, blocks in load(memory, starts[numbers], np.full(len(numbers), 8 * width)):
        shape = len(blocks.words) - width + 1, width
        windows = np.ndarray(shape, np.int64, blocks.words.data, strides=(8, 8))
        rows[numbers[part]] = windows[blocks.places]
    return rows


def read_words(memory: Memory, addresses: I64) -> I64:
    return read_rows(memory, addresses, 1)[:, 0]


def _in_order(starts: I64, wanted: Bools | bool) -> I64:
    numbers = (wanted & could_point(starts) & (starts & 7 == 0)).nonzero()[0]
    ordered: I64 = numbers[starts[numbers].argsort(kind="stable")]
    return ordered
