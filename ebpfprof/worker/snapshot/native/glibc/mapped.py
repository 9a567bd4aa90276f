"""Finds the chunks that have a mapping of their own. The kernel merges such mappings."""

from collections.abc import Iterator

import numpy as np

from ebpfprof.arch import PAGE_SIZE
from ebpfprof.common.arrays import I64
from ebpfprof.worker.snapshot.memory import Memory
from ebpfprof.worker.snapshot.native.glibc.layout import FLAGS, HEADER, IS_MMAPPED, SMALLEST_CHUNK
from ebpfprof.worker.snapshot.spans import Spans

_REMAINDERS = IS_MMAPPED, PAGE_SIZE - HEADER + IS_MMAPPED


def first_headers(memory: Memory, spans: Spans) -> Iterator[tuple[I64, I64]]:
    """The resident pages that start as a first chunk does, and their size fields."""
    for address, words in memory.pieces(spans & memory.residency.anonymous):
        before, heads = words[:: PAGE_SIZE // 8], words[1 :: PAGE_SIZE // 8]
        pages = np.flatnonzero((before == 0) & (heads >= SMALLEST_CHUNK))
        yield address + pages * PAGE_SIZE, heads[pages]


class MappedChunks:
    def __init__(self, memory: Memory, spans: Spans, expected: int) -> None:
        """`spans` is the memory that may hold them."""
        self._memory, self._spans, self.missing = memory, spans, expected
        self.found: dict[int, tuple[int, int]] = {}
        """By the start of its mapping: a block's address, and the end of the mapping."""
        if expected > 0:
            self._search()

    @property
    def spans(self) -> Spans:
        return Spans.of((start, end) for start, (_, end) in self.found.items())

    def _search(self) -> None:
        """Most lie at the start of a mapping or behind one another, which saves reading it all."""
        memory = self._memory
        starts = np.array([region.start for region in memory.regions])
        self._try(np.union1d(starts[self._spans.holds(starts)], self._spans.starts))
        if self.missing > 0:
            self._spans -= self.spans
            for pages, heads in first_headers(memory, self._spans):
                self._try(pages[np.isin(heads % PAGE_SIZE, _REMAINDERS)])
                if self.missing <= 0:
                    break
        # Of two that overlap, the later is data that only looks like a header.
        end = 0
        for start in sorted(self.found):
            if start < end:
                del self.found[start]
            else:
                end = self.found[start][1]

    def _try(self, starts: I64) -> None:
        limits = self._spans.ends[self._spans.ends.searchsorted(starts, "right")]
        for start, limit in zip(starts.tolist(), limits.tolist(), strict=True):
            while start < limit and start not in self.found:
                if not (block := _mapped_block(self._memory, start)) or block[1] > limit:
                    break
                self.found[start] = block
                self.missing -= 1
                start = block[1]


def _mapped_block(memory: Memory, start: int) -> tuple[int, int] | None:
    """The address of the block in a mapping that starts here, and the mapping's end."""
    before, head, first = memory.unpack("3q", start)
    if before or not (size := mapping_size(0, head)):
        return None
    # memalign leaves the first header behind, and only the second one follows a realloc.
    alignment = SMALLEST_CHUNK
    while first in (0, HEADER) and alignment < size:
        address = start + alignment - start % alignment
        lead, head = memory.unpack("2q", address - HEADER)
        if lead == address - HEADER - start and (whole := mapping_size(lead, head)):
            return address, start + whole
        alignment = 2 * (address & -address)
    return start + HEADER, start + size


def mapping_size(lead: int, head: int) -> int:
    """0 if this is not a mapped chunk's header. From 2.43 its size leaves a header's room out."""
    size = lead + head - IS_MMAPPED
    size += HEADER if size % PAGE_SIZE else 0
    return size if head & FLAGS == IS_MMAPPED and 0 <= lead < size and size % PAGE_SIZE == 0 else 0
