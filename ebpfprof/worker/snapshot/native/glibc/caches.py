"""Finds the free chunks that are still marked as in use: those in a tcache or a fast bin."""

from collections import Counter
from collections.abc import Iterator
from itertools import starmap

import numpy as np

from ebpfprof.common.arrays import I32, I64, Bools
from ebpfprof.worker.snapshot.memory import Memory
from ebpfprof.worker.snapshot.native._blocks import Blocks
from ebpfprof.worker.snapshot.native._shared import places
from ebpfprof.worker.snapshot.native.glibc.arenas import Arena
from ebpfprof.worker.snapshot.native.glibc.layout import FLAGS, HEADER, SMALLEST_CHUNK
from ebpfprof.worker.snapshot.objects import slices
from ebpfprof.worker.snapshot.spans import Spans

_SMALL_BINS = 64
# `tcache_perthread_struct` by the size of its chunk: before 2.30, before 2.42, and since.
_TCACHES = {
    0x250: np.dtype([("counts", "u1", 64), ("entries", "i8", 64)]),
    0x290: np.dtype([("counts", "u2", 64), ("entries", "i8", 64)]),
    0x300: np.dtype([("counts", "u2", 76), ("entries", "i8", 76)]),
}
_COUNTS_ROOM = 0x300
"""This one counts the places that are left in each bin."""
_LONGEST_FOLLOWED = 128
"""The rest of a longer list is found among the links of all chunks of its size."""
_TCACHES_AT_ONCE = 1024


def possible_tcaches(blocks: Blocks, most: int) -> I64:
    """The addresses of those that have a tcache's size, and start with small counts."""
    too_high = (0xFFFF << most.bit_length() & 0xFFFF) * 0x0001_0001_0001_0001
    sized = np.flatnonzero((blocks.sizes >= min(_TCACHES)) & (blocks.sizes <= max(_TCACHES)))
    if not len(sized):
        return sized
    words, sizes = blocks.first_words[sized].view(np.uint64), blocks.sizes[sized]
    # The oldest layout has a byte for each count.
    words = np.where(sizes == min(_TCACHES), (words | words >> 8) & 0x00FF_00FF_00FF_00FF, words)
    fitting: Bools = np.isin(sizes, list(_TCACHES)) & (words & too_high == 0)
    return blocks.addresses[sized[fitting]]


class Caches:
    def __init__(self, memory: Memory, masked: bool, addresses: I64, sizes: np.ndarray) -> None:
        """Of the chunks that are marked as in use."""
        self._memory, self._masked = memory, masked
        self._addresses, self._sizes = addresses, sizes
        self.free: Bools = np.zeros(len(addresses), np.bool_)
        self.tcaches: list[int] = []
        """The indexes of the blocks that are a thread's tcache."""
        self.in_tcaches = Spans.of()
        self._second_words: Counter[int] = Counter()

    def find(self, arenas: list[Arena], tcaches: I64, tcache_count: int) -> None:
        """`tcaches` is the addresses of the blocks that may be one."""
        candidates = places(self._addresses, np.sort(tcaches))
        lists = [*self._tcache_lists(candidates, tcache_count), *self._fast_lists(arenas)]
        found = [self._follow(*each) for each in lists]
        pairs = zip(lists, found, strict=True)
        self.in_tcaches = Spans.of(
            (n, n + size) for (_, offset, size), blocks in pairs if not offset for n in blocks
        )
        long = [n for n, blocks in enumerate(found) if len(blocks) == _LONGEST_FOLLOWED]
        self._mark([block for blocks in found for block in blocks])
        if long:
            chosen = np.flatnonzero(np.isin(self._sizes, [lists[n][2] for n in long]))
            successors = self._successors(chosen)
            # Meanwhile the lists may have lost the chunks that were at their heads.
            self._mark([block for n in long for block in self._follow(*lists[n])])
            self.free[chosen[_reached(successors, self.free[chosen])]] = True

    def keys(self) -> set[int]:
        """A cached chunk's mark: from 2.29 the tcache's address, from 2.34 a random word."""
        common = (word for word, _ in self._second_words.most_common(1) if word >> 48)
        return {*self._addresses[self.tcaches].tolist(), *(common if self._masked else ())}

    def _tcache_lists(self, candidates: I64, most: int) -> Iterator[tuple[int, int, int]]:
        """Where each list's head is, what to add to its links, and the size of its chunks."""
        for size, layout in _TCACHES.items():
            indexes = candidates[self._sizes[candidates] == size]
            for first in range(0, len(indexes), _TCACHES_AT_ONCE):
                some = indexes[first : first + _TCACHES_AT_ONCE]
                rows = self._memory.gather(self._addresses[some], layout)
                entries = rows["entries"][:, :_SMALL_BINS]
                counts = rows["counts"][:, :_SMALL_BINS].astype(np.int32)
                counts = most - counts if size == _COUNTS_ROOM else counts
                filled = (counts > 0) & (entries > 0) & (entries % HEADER == 0)
                # The thread may be in the middle of changing one bin.
                odd = (~filled & ((counts != 0) | (entries != 0))).sum(axis=1)
                in_range = ((counts >= 0) & (counts <= most)).all(axis=1)
                for row in np.flatnonzero(in_range & (odd <= 1) & (filled.sum(axis=1) > odd)):
                    heads = int(self._addresses[some[row]]) + layout["counts"].itemsize
                    bins = np.flatnonzero(filled[row]).tolist()
                    lists = [(heads + 8 * n, 0, SMALLEST_CHUNK + HEADER * n) for n in bins]
                    if first_list := next(filter(None, starmap(self._follow, lists)), None):
                        self.tcaches.append(int(some[row]))
                        self._second_words.update(self._memory.word(n + 8) for n in first_list)
                        yield from lists

    def _fast_lists(self, arenas: list[Arena]) -> Iterator[tuple[int, int, int]]:
        for arena in arenas:
            heads = arena.fast_bins
            for n in np.flatnonzero(self._memory.array(heads.start, len(heads), np.int64)).tolist():
                yield heads[n], HEADER, SMALLEST_CHUNK + HEADER * n

    def _follow(self, head: int, offset: int, size: int) -> list[int]:
        blocks: list[int] = []
        link = self._memory.word(head)
        while link > 0 and link % HEADER == 0 and len(blocks) < _LONGEST_FOLLOWED:
            block = link + offset
            field, link = self._memory.unpack("2q", block - 8)
            link ^= block >> 12 if self._masked else 0
            if field & ~FLAGS != size:
                break
            blocks.append(block)
        return blocks

    def _mark(self, blocks: list[int]) -> None:
        indexes = places(self._addresses, np.array(blocks, np.int64))
        self.free[indexes[indexes >= 0]] = True

    def _successors(self, chosen: I64) -> I32:
        """For each, the one of them that it would lead to if it were in a list, or else -1."""
        addresses, successors = self._addresses[chosen], np.zeros(len(chosen), np.int32)
        for part in slices(len(chosen)):
            links = self._memory.gather(addresses[part])
            links = links ^ addresses[part] >> 12 if self._masked else links
            # A fast bin links to headers, and a tcache to blocks.
            found = np.maximum(places(addresses, links + HEADER), places(addresses, links))
            same = self._sizes[chosen[found]] == self._sizes[chosen[part]]
            successors[part] = np.where(same, found, -1)
        return successors


def _reached(successors: I32, seeds: Bools) -> Bools:
    """Each round doubles the length of the steps."""
    steps: I32 = np.append(successors, np.int32(-1))
    reached = np.append(seeds, True)
    while not reached[targets := steps[reached]].all():
        reached[targets] = True
        steps = steps[steps]
    return reached[:-1]
