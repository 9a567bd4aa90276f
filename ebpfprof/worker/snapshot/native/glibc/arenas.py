"""Finds malloc's arenas, and the stretches of memory that each has cut into chunks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ebpfprof.worker.snapshot.heap import Unreadable
from ebpfprof.worker.snapshot.memory import Memory
from ebpfprof.worker.snapshot.native.glibc.layout import FLAGS, HEADER, SMALLEST_CHUNK, Layout

# Offsets in `struct malloc_state`.
FAST_BINS, FAST_BIN_COUNT = 16, 10
_FLAGS, _TOP, _BINS, _LAST_BIN, _NEXT = 4, 96, 112, 2128, 2160
ARENA_BYTES = 2200
_NONCONTIGUOUS = 2
_HEAP_ALIGNMENTS = 64 << 20, 8 << 20, 4 << 30
"""The usual one, and those with huge pages of 2 MB and 1 GB."""
_HEAP_INFO_SIZES = 32, 48
_MOST_ARENAS = 1 << 13


class Parameters(NamedTuple):
    """From `struct malloc_par`."""

    trim_threshold: int
    mapped_bytes: int
    sbrk_base: int
    tcache_count: int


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
    top: int
    top_bytes: int
    contiguous: bool


def read_parameters(memory: Memory, layout: Layout, bias: int) -> Parameters:
    counters = layout.mmap_counters + bias + 16
    mapped, _, sbrk_base, _, _, tcache_count = memory.unpack("6q", counters + -counters % 8)
    return Parameters(memory.word(layout.parameters + bias), mapped, sbrk_base, tcache_count)


def find_main_arena(memory: Memory, layout: Layout, bias: int) -> int | None:
    """An empty bin points to itself, and the last bin is always empty. None before any malloc."""
    start = layout.data[0] + bias & ~7
    words = memory.array(start, layout.data[1] // 8, np.int64)
    bins = start + 8 * np.arange(len(words) - 1) - HEADER
    empty = bins[(words[:-1] == bins) & (words[1:] == bins)] + HEADER
    for address in (empty[::-1][:_MOST_ARENAS] - _LAST_BIN).tolist():
        following = memory.word(address + _NEXT)
        if following == address or _first_heap(memory, following):
            return int(address)
    if len(empty):
        raise Unreadable("its main arena was not found")
    return None


def read_arenas(memory: Memory, main: int) -> tuple[list[Arena], bool]:
    """The main one comes first. Also returns whether their ring was whole."""
    arenas: dict[int, Arena] = {}
    address = main
    while address not in arenas and len(arenas) < _MOST_ARENAS:
        if address != main and not _first_heap(memory, address):
            break
        top = memory.word(address + _TOP)
        size = memory.word(top + 8) & ~FLAGS if top != address + _BINS - HEADER else 0
        contiguous = not memory.u32(address + _FLAGS) & _NONCONTIGUOUS
        arenas[address] = Arena(address, top, size, contiguous)
        address = memory.word(address + _NEXT)
    return list(arenas.values()), address == main


def thread_segments(memory: Memory, arena: Arena) -> Iterator[Segment]:
    """The arena's heaps, the newest first. Each starts with a `heap_info`."""
    first = _first_heap(memory, arena.address)
    fitting = (n for n in _HEAP_ALIGNMENTS if memory.word(arena.top & -n) == arena.address)
    alignment = next(fitting, 0)
    heap, seen = arena.top & -alignment, set()
    while first and heap and heap % alignment == 0 and heap not in seen:
        seen.add(heap)
        owner, previous, size = memory.unpack("3q", heap)
        if owner != arena.address or not 0 < size <= alignment:
            return
        start = heap + arena.address - first + (ARENA_BYTES if heap == first else 0)
        stop = arena.top if len(seen) == 1 else heap + size - SMALLEST_CHUNK - HEADER
        yield Segment(start + -start % HEADER, stop, (heap, heap + alignment), main=False)
        heap = previous


def _first_heap(memory: Memory, arena: int) -> int:
    """A thread's arena follows the header of its first heap. 0 if this is no arena."""
    heap = arena & -min(_HEAP_ALIGNMENTS)
    return heap if arena - heap in _HEAP_INFO_SIZES and memory.word(heap) == arena else 0
