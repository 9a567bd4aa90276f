"""Finds the free blocks in the threads' caches, which their extents count as in use."""

from collections.abc import Iterator

import numpy as np

from ebpfprof.common.arrays import I64, ranges
from ebpfprof.worker.snapshot.memory import Memory
from ebpfprof.worker.snapshot.native.jemalloc.layout import Layout

_BIN_WORDS = 3
_MOST_LARGE_BINS = 37
_MOST_CACHED = 1 << 13
_MOST_CACHES = 1 << 14
_LARGEST_STACKS = 1 << 20
_ARENA_HEAD_WORDS = 2048
"""An arena's statistics come first, and then its list of caches."""
_NEAR = 1 << 13


class Caches:
    """Each has a `cache_bin_array_descriptor_t`. An arena keeps those of its threads in a ring."""

    def __init__(self, memory: Memory, layout: Layout, small_bins: int, arenas: I64) -> None:
        """`arenas` may hold other addresses too."""
        self._memory, self._layout, self._small_bins = memory, layout, small_bins
        self.stacks: list[int] = []
        """An address in each of the blocks that hold a cache's pointers."""
        nothing = np.zeros(0, np.int64)
        found = [(nothing, nothing), *map(self._slots, self._descriptors(arenas))]
        slots, bins = map(np.concatenate, zip(*found, strict=True))
        blocks = memory.gather(slots)
        order = blocks.argsort()
        self.blocks: I64 = blocks[order]
        self._slots_of_blocks, self._bins_of_blocks = slots[order], bins[order]

    def still_hold(self, address: int) -> bool:
        index = int(self.blocks.searchsorted(address))
        if index == len(self.blocks) or self.blocks[index] != address:
            return False
        slot, bin_address = self._slots_of_blocks[index], self._bins_of_blocks[index]
        top, _ = self._stacks(self._memory.array(bin_address, _BIN_WORDS, np.int64))
        return bool(top[0] <= slot) and self._memory.word(slot) == address

    def _descriptors(self, arenas: I64) -> Iterator[int]:
        memory, seen = self._memory, set[int]()
        for arena in arenas.tolist():
            words = np.unique(memory.array(arena, _ARENA_HEAD_WORDS, np.int64))
            near = np.abs(memory.gather(words + 16) - words) < _NEAR
            for address in words[near & (words > _NEAR)].tolist():
                while address not in seen and len(seen) < _MOST_CACHES and self._describes(address):
                    seen.add(address)
                    yield address
                    address = memory.word(address)

    def _describes(self, address: int) -> bool:
        """A cache's bins lie at a known distance, or behind a pointer back to it."""
        bins, large_bins = self._memory.unpack("2q", address + 16)
        if not self._layout.counts_cached:
            return bool(abs(bins - address) < _NEAR and self._memory.word(bins - 8) == address - 16)
        between = address - bins - 8 * _BIN_WORDS * self._small_bins
        return bool(0 < between <= 64 and 0 < large_bins - address <= 128)

    def _slots(self, descriptor: int) -> tuple[I64, I64]:
        """Where the pointers to the cached blocks are, and the bin of each."""
        small, large = self._memory.unpack("2q", descriptor + 16)
        steps = 8 * _BIN_WORDS * np.arange(self._small_bins + _MOST_LARGE_BINS)
        bins = small + steps
        if self._layout.counts_cached:
            bins[self._small_bins :] = large + steps[:_MOST_LARGE_BINS]
        tops, counts = self._stacks(self._memory.gather(bins, f"V{8 * _BIN_WORDS}").view(np.int64))
        # The bins' stacks lie in one block. Whatever follows the last bin points elsewhere.
        own = (tops >= tops[0]) & (tops - tops[0] < _LARGEST_STACKS) & (tops % 8 == 0)
        counts = np.where(own & (counts < _MOST_CACHED), counts, 0)
        self.stacks.append(int(tops[0]))
        return 8 * ranges(tops // 8, counts), bins.repeat(counts)

    def _stacks(self, words: I64) -> tuple[I64, I64]:
        """Of bins: the address of the newest entry, and the number of entries."""
        first, _, last = words.reshape(-1, _BIN_WORDS).T
        if self._layout.counts_cached:
            counts = first >> 32 & 0xFFFF
            return last - 8 * counts, counts
        return first, ((last >> 32) - first & 0xFFFF) // 8
