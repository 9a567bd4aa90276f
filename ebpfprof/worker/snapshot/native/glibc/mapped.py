"""Finds the chunks that have a mapping of their own. The kernel merges such mappings."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ebpfprof.arch import PAGE_SIZE
from ebpfprof.common.arrays import I64, runs
from ebpfprof.worker.snapshot.memory import Memory
from ebpfprof.worker.snapshot.native.glibc.layout import FLAGS, HEADER, IS_MMAPPED, SMALLEST_CHUNK
from ebpfprof.worker.snapshot.spans import Spans

_ROUNDS = 3
_MOST_REFRESHES = 8
_REMAINDERS = IS_MMAPPED, PAGE_SIZE - HEADER + IS_MMAPPED


def first_headers(memory: Memory, resident: Spans) -> Iterator[tuple[I64, I64]]:
    """The pages that start as a first chunk does, and their size fields."""
    for address, words in memory.pieces(resident):
        before, heads = words[:: PAGE_SIZE // 8], words[1 :: PAGE_SIZE // 8]
        pages = np.flatnonzero((before == 0) & (heads >= SMALLEST_CHUNK))
        yield address + pages * PAGE_SIZE, heads[pages]


def private_mappings(memory: Memory) -> Spans:
    return Spans.of(r[:2] for r in memory.regions if r.anonymous and r.writable and r.private)


class MappedChunks:
    def __init__(self, memory: Memory, arenas: Spans, count: Callable[[], int]) -> None:
        """`count` tells how many malloc has now."""
        self._memory, self._arenas, self._count = memory, arenas, count
        self._room, self._refreshes_left = Spans.of(), _MOST_REFRESHES
        self.found: dict[int, tuple[int, int]] = {}
        """By the start of its mapping: a block's address, and the end of the mapping."""

    @property
    def spans(self) -> Spans:
        return Spans.of((start, end) for start, (_, end) in self.found.items())

    def search(self, known: Iterable[int]) -> int:
        """`known` is where some were before. Returns how many it has missed for certain."""
        counts = [self._count()]
        # Most lie at the start of a mapping or behind one another, which saves reading it all.
        while len(counts) <= _ROUNDS:
            self._refresh()
            starts = [*known, *self.found, *(region.start for region in self._memory.regions)]
            self.found = {}
            self._try(np.union1d(np.array(starts, np.int64), self._room.starts))
            counts.append(self._count())
            if len(self.found) >= min(counts[-2:]):
                return 0
        self._scan(min(counts))
        return max(counts[0] - len(self.found), 0) if {*counts, self._count()} == {counts[0]} else 0

    def _refresh(self) -> None:
        self._memory.refresh()
        self._room = private_mappings(self._memory) - self._arenas

    def _scan(self, count: int) -> None:
        """The kernel maps from the top down, and runtimes often put their own heaps far below."""
        left = (self._room - self.spans) & self._memory.residency.anonymous
        for mapping in reversed(list(runs(self._room.starts.searchsorted(left.starts, "right")))):
            end, resident = 0, Spans(left.starts[mapping], left.ends[mapping])
            for pages, heads in first_headers(self._memory, resident):
                if len(starts := pages[np.isin(heads % PAGE_SIZE, _REMAINDERS)]):
                    end = self._try(starts, end)
                if len(self.found) >= count:
                    return

    def _try(self, starts: I64, end: int = 0) -> int:
        """Returns the end of the last block. A start before that is data like a header."""
        for start in starts[self._room.holds(starts)].tolist():
            while start >= end and (block := _mapped_block(self._memory, start)):
                if start in self.found or not self._is_mapped(start, block[1]):
                    break
                self.found[start] = block
                start = end = block[1]
        return end

    def _is_mapped(self, start: int, end: int) -> bool:
        """realloc may have made it longer since the list of mappings was read."""

        def fits() -> bool:
            index = int(self._room.starts.searchsorted(start, "right")) - 1
            return index >= 0 and end <= int(self._room.ends[index])

        if not fits() and self._refreshes_left:
            self._refreshes_left -= 1
            self._refresh()
        return fits()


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
