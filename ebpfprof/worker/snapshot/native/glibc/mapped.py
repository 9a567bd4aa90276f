"""Finds the chunks that have a mapping of their own. The kernel merges such mappings."""

from collections.abc import Iterator

import numpy as np

from ebpfprof.arch import PAGE_SIZE
from ebpfprof.common.arrays import I64
from ebpfprof.worker.snapshot.memory import Memory
from ebpfprof.worker.snapshot.native.glibc.layout import FLAGS, HEADER, IS_MMAPPED, SMALLEST_CHUNK
from ebpfprof.worker.snapshot.spans import Spans


def first_headers(memory: Memory, spans: Spans) -> Iterator[tuple[I64, I64]]:
    """The resident pages that start as a first chunk does, and their size fields."""
    for address, words in memory.pieces(spans & memory.residency.anonymous):
        before, heads = words[:: PAGE_SIZE // 8], words[1 :: PAGE_SIZE // 8]
        pages = np.flatnonzero((before == 0) & (heads >= SMALLEST_CHUNK))
        yield address + pages * PAGE_SIZE, heads[pages]


class MappedChunks:
    def __init__(self, memory: Memory, spans: Spans, expected_bytes: int) -> None:
        """`spans` is the memory that may hold them."""
        self._memory, self._spans, self._missing = memory, spans, expected_bytes
        self.found: dict[int, tuple[int, int]] = {}
        """By the start of its mapping: a block's address, and the end of the mapping."""
        if expected_bytes > 0:
            self._search()

    @property
    def spans(self) -> Spans:
        return Spans.of((start, end) for start, (_, end) in self.found.items())

    def _search(self) -> None:
        """Most lie at the start of a mapping or behind one another, which saves reading it all."""
        memory = self._memory
        starts = np.array([region.start for region in memory.regions])
        self._try(np.union1d(starts[self._spans.holds(starts)], self._spans.starts))
        if self._missing > 0:
            self._spans -= self.spans
            for pages, heads in first_headers(memory, self._spans):
                self._try(pages[heads % PAGE_SIZE == IS_MMAPPED])
                if self._missing <= 0:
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
                if not (block := mapped_block(self._memory, start)) or block[1] > limit:
                    break
                self.found[start] = block
                self._missing -= block[1] - start
                start = block[1]


def mapped_block(memory: Memory, start: int) -> tuple[int, int] | None:
    """The address of the block in a mapping that starts here, and the mapping's end."""
    before, head, first, second = memory.unpack("4q", start)
    if before or head < PAGE_SIZE or head % PAGE_SIZE != IS_MMAPPED:
        return None
    end = start + (head & ~FLAGS)
    # memalign leaves the first header behind, and only the second one follows a realloc.
    alignment = SMALLEST_CHUNK
    while not (first or second) and alignment < end - start:
        address = start + HEADER + SMALLEST_CHUNK
        address += -address % alignment
        lead, size = memory.unpack("2q", address - HEADER)
        if (
            lead == address - HEADER - start
            and size > 0
            and (lead + size) % PAGE_SIZE == IS_MMAPPED
        ):
            return address, start + lead + size - IS_MMAPPED
        alignment = 2 * (address & -address)
    return start + HEADER, end
