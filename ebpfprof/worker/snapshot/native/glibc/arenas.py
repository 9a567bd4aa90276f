"""Finds malloc's arenas, and the stretches of memory that each has cut into chunks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ebpfprof.arch import PAGE_SIZE
from ebpfprof.worker.snapshot.heap import Unreadable
from ebpfprof.worker.snapshot.memory import Memory
from ebpfprof.worker.snapshot.native.glibc.layout import HEADER, SMALLEST_CHUNK, Layout

# `struct malloc_state` differs only before `top`, whose offsets in 2.27, 2.17 and 2.43 these are.
_TOP_OFFSETS = 96, 88, 8
_FLAGS = 4
# Offsets from `top`. The fast bins lie just before it.
_LAST_BIN, _NEXT, _END = 2032, 2064, 2104
_FAST_BINS = 10
_NONCONTIGUOUS = 2
_HEAP_BYTES, _SMALLEST_HEAP = 64 << 20, 8 << 20
"""What is reserved for a heap, at a multiple of it. With huge pages it is four of them."""
_HEAP_INFO_SIZES = 32, 48
_MOST_ARENAS = 1 << 13


class Parameters(NamedTuple):
    """From `struct malloc_par`."""

    trim_threshold: int
    mapped_chunks: int
    sbrk_base: int
    tcache_count: int
    heap_bytes: int


class Segment(NamedTuple):
    """A row of chunks."""

    start: int
    stop: int
    """A chunk that starts here or later is the top one or a fencepost."""
    owned: tuple[int, int]
    """With the header, and the room that it may grow into."""
    main: bool


class Arena(NamedTuple):
    address: int
    top_field: int
    """The address of the pointer to the top chunk."""

    @property
    def end(self) -> int:
        return self.top_field + _END

    @property
    def fast_bins(self) -> range:
        """The addresses of their heads."""
        first = self.top_field - 8 * _FAST_BINS
        return range(first, self.top_field, 8) if first > self.address else range(0)

    def contiguous(self, memory: Memory) -> bool:
        """The main arena is until `brk` fails for the first time."""
        return not memory.u32(self.address + _FLAGS) & _NONCONTIGUOUS

    def top(self, memory: Memory) -> int:
        """The arena may have grown since the list of mappings was read."""
        if not memory.region_at((top := memory.word(self.top_field)) + 8):
            memory.refresh()
        return top


def read_parameters(memory: Memory, layout: Layout, bias: int) -> Parameters:
    mapped, rest = memory.u32(layout.mmap_counters + bias), layout.mmap_counters + bias + 32
    base, old_base, _, tcache_count = memory.unpack("4q", rest + -rest % 8)
    # In versions that have no tcache, a counter that stays zero comes before `sbrk_base`.
    if not base and old_base > PAGE_SIZE:
        base, tcache_count = old_base, 0
    threshold = memory.word(layout.parameters + bias)
    # From 2.35 the size of huge pages and an int come before the counters.
    huge = memory.word(layout.mmap_counters + bias - 12) if layout.mmap_counters % 8 else 0
    heap_bytes = 4 * huge if huge > PAGE_SIZE else _HEAP_BYTES
    return Parameters(threshold, mapped, base, tcache_count & 0xFFFF, heap_bytes)


def find_arenas(memory: Memory, layout: Layout, bias: int) -> list[Arena]:
    """The main one comes first. There are none before the first call of malloc.

    An empty bin points to itself, the last bin is always empty, and the arenas form a ring.
    """
    start = layout.data[0] + bias & ~7
    words = memory.array(start, layout.data[1] // 8, np.int64)
    bins = start + 8 * np.arange(len(words) - 1) - HEADER
    empty = bins[(words[:-1] == bins) & (words[1:] == bins)] + HEADER
    for top_field in (empty[::-1][:_MOST_ARENAS] - _LAST_BIN).tolist():
        for offset in _TOP_OFFSETS:
            if arenas := _ring(memory, top_field - offset, offset):
                return arenas
    if len(empty) > _FAST_BINS:
        raise Unreadable("the list of its arenas is damaged")
    return []


def _ring(memory: Memory, main: int, top_offset: int) -> list[Arena]:
    arenas = {main: Arena(main, main + top_offset)}
    address = memory.word(main + top_offset + _NEXT)
    while address not in arenas and len(arenas) < _MOST_ARENAS and _first_heap(memory, address):
        arenas[address] = Arena(address, address + top_offset)
        address = memory.word(address + top_offset + _NEXT)
    return list(arenas.values()) if address == main else []


def thread_segments(memory: Memory, arena: Arena, alignment: int) -> Iterator[Segment]:
    """The arena's heaps, the newest first. Each starts with a `heap_info`."""
    first, top = _first_heap(memory, arena.address), arena.top(memory)
    heap, seen = top & -alignment, set()
    while heap and heap % alignment == 0 and heap not in seen:
        seen.add(heap)
        owner, previous, size = memory.unpack("3q", heap)
        if owner != arena.address or not 0 < size <= alignment:
            return
        start = arena.end if heap == first else heap + arena.address - first
        stop = top if len(seen) == 1 else heap + size - SMALLEST_CHUNK - HEADER
        yield Segment(start + -start % HEADER, stop, (heap, heap + alignment), main=False)
        heap = previous


def _first_heap(memory: Memory, arena: int) -> int:
    """A thread's arena follows the header of its first heap. 0 if this is no arena."""
    heap = arena & -_SMALLEST_HEAP
    if arena - heap not in _HEAP_INFO_SIZES:
        return 0
    if not memory.region_at(heap):
        memory.refresh()
    return heap if memory.word(heap) == arena else 0
