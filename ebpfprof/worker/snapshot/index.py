"""Finds the object at or below an address in constant time, by counting bits."""

import numpy as np

from ebpfprof.common.arrays import I64

_WORD_SHIFT, _CELL_SHIFT = 3, 9
"""A cell has a bit for each of its 64 words, which is set if an object starts there."""
_WIDE_GAP = 1 << 14
_BATCH = 1 << 16


class AddressIndex:
    """Only clusters of addresses have cells. It takes about 2% of a heap of small objects."""

    def __init__(self, addresses: I64) -> None:
        """They are in ascending order, and there is at least one."""
        batches = range(0, len(addresses), _BATCH)
        gaps = [
            n + np.flatnonzero(np.diff(addresses[n : n + _BATCH + 1]) > _WIDE_GAP) for n in batches
        ]
        lasts = np.append(np.concatenate(gaps), len(addresses) - 1)
        self._starts = addresses[np.append(0, lasts[:-1] + 1)] >> _CELL_SHIFT << _CELL_SHIFT
        self._lasts = addresses[lasts]
        counts = ((self._lasts - self._starts) >> _CELL_SHIFT) + 1
        self._shifts = ((counts.cumsum() - counts) << _CELL_SHIFT) - self._starts
        self._bits = np.zeros(counts.sum(), np.uint64)
        before = np.zeros(counts.sum() + 1, np.int32)
        for first in batches:
            cells, words = self._locate(addresses[first : first + _BATCH])
            runs = np.flatnonzero(np.diff(cells, prepend=-1))
            self._bits[cells[runs]] |= np.bitwise_or.reduceat(np.uint64(1) << words, runs)
            before[cells[runs] + 1] += np.diff(runs, append=len(cells)).astype(np.int32)
        self._before = before.cumsum(out=before)

    def nearest(self, pointers: I64) -> I64:
        """The last address in each one's word or below it. For one below all, 0 or -1."""
        cells, words = self._locate(pointers)
        below = np.bitwise_count(self._bits[cells] << np.uint64(63) - words)
        found: I64 = np.add(self._before[cells], below, dtype=np.int64)
        found -= 1
        return found

    def _locate(self, addresses: I64) -> tuple[I64, np.ndarray]:
        """The cell of each, and the word within it."""
        addresses = np.maximum(addresses, self._starts[0])
        clusters = self._starts[1:].searchsorted(addresses, "right") if len(self._starts) > 1 else 0
        places = np.minimum(addresses, self._lasts[clusters]) + self._shifts[clusters]
        return places >> _CELL_SHIFT, (places >> _WORD_SHIFT & 63).view(np.uint64)
