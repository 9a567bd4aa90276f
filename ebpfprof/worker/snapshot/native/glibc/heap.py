"""What glibc's heap can tell after it has been read."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ebpfprof.arch import PAGE_SIZE
from ebpfprof.worker.snapshot.heap import Heap
from ebpfprof.worker.snapshot.memory import Memory
from ebpfprof.worker.snapshot.native.glibc import remedies
from ebpfprof.worker.snapshot.native.glibc.arenas import Arena
from ebpfprof.worker.snapshot.native.glibc.layout import (
    FLAGS,
    HEADER,
    IS_MMAPPED,
    PREV_INUSE,
    SMALLEST_CHUNK,
)
from ebpfprof.worker.snapshot.native.glibc.mapped import mapping_size
from ebpfprof.worker.snapshot.spans import Spans

_LARGEST_FAST = 176


@dataclass(kw_only=True)
class GlibcHeap(Heap):
    memory: Memory
    masked_links: bool
    trim_threshold: int
    tcache_keys: Collection[int]
    in_tcaches: Spans
    arenas: Sequence[Arena]
    arena_spans: Sequence[Spans]

    def size_now(self, address: int) -> int:
        if address % HEADER:
            return 0
        lead, head, first, second = self.memory.unpack("4q", address - HEADER)
        size: int = head & ~FLAGS
        if head & IS_MMAPPED:
            aligned = (address - HEADER - lead) % PAGE_SIZE == 0
            return size - HEADER if aligned and mapping_size(lead, head) else 0
        if size < SMALLEST_CHUNK or head & 8 or second in self.tcache_keys:
            return 0
        if self.memory.word(address + size - 8) & (PREV_INUSE | IS_MMAPPED | 8) != PREV_INUSE:
            return 0
        cached = self._in_tcache(address, size, first) or self._in_fast_bin(address, size, first)
        return 0 if cached or self._in_free_chunk(address) else size - 8

    def remedy(self, free_bytes: int) -> str | None:
        if not free_bytes or not len(self.addresses):
            return None
        if 2 * self.in_tcaches.size > free_bytes:
            return remedies.SMALLER_TCACHES
        idle = remedies.unused_pages(self.addresses, self.sizes) - self.in_tcaches
        idle &= self.memory.residency.anonymous
        tops = Spans.of(map(self._top, self.arenas))
        return remedies.remedy(free_bytes, idle, self.arena_spans, tops, self.trim_threshold)

    def _top(self, arena: Arena) -> tuple[int, int]:
        top = self.memory.word(arena.top_field)
        size = self.memory.word(top + 8) & ~FLAGS
        return (top, top + size) if 0 < size < 1 << 47 else (0, 0)

    def _in_tcache(self, address: int, size: int, first_word: int) -> bool:
        """By its masked link, for the key is unknown if all tcaches were empty when read."""
        if self.tcache_keys or not self.masked_links:
            return False
        link = first_word ^ address >> 12
        return not link or self.memory.word(link - 8) & ~FLAGS == size

    def _in_fast_bin(self, address: int, size: int, first_word: int) -> bool:
        if size > _LARGEST_FAST or not self.arenas[0].fast_bins:
            return False
        link = first_word ^ address >> 12 if self.masked_links else first_word
        return self.memory.word(link + 8) & ~FLAGS == size if link else self.masked_links

    def _in_free_chunk(self, address: int) -> bool:
        """A chunk that was merged with the free one before it leaves its header behind."""
        if not (count := int(self.addresses.searchsorted(address))):
            return False
        chunk = int(self.addresses[count - 1]) + int(self.sizes[count - 1]) - HEADER
        size = self.memory.word(chunk + 8) & ~FLAGS
        if not chunk + HEADER < address < chunk + size:
            return False
        if (chunk + size) % PAGE_SIZE == 0 and any(
            self.memory.word(arena.top_field) == chunk for arena in self.arenas
        ):
            return True
        before, head = self.memory.unpack("2q", chunk + size)
        return bool(before == size and not head & PREV_INUSE)
