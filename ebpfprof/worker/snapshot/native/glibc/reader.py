"""Puts the arenas, the mapped chunks and the caches together into one heap."""

from dataclasses import dataclass

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.worker.snapshot.heap import Heap
from ebpfprof.worker.snapshot.memory import Memory
from ebpfprof.worker.snapshot.native.glibc import arenas
from ebpfprof.worker.snapshot.native.glibc.arenas import Segment
from ebpfprof.worker.snapshot.native.glibc.blocks import BlockTypes
from ebpfprof.worker.snapshot.native.glibc.caches import Caches
from ebpfprof.worker.snapshot.native.glibc.chunks import Blocks, Walk
from ebpfprof.worker.snapshot.native.glibc.layout import (
    FLAGS,
    HEADER,
    IS_MMAPPED,
    PREV_INUSE,
    SMALLEST_CHUNK,
    Layout,
)
from ebpfprof.worker.snapshot.native.glibc.mapped import MappedChunks
from ebpfprof.worker.snapshot.objects import union
from ebpfprof.worker.snapshot.spans import Spans
from ebpfprof.worker.snapshot.target import Target

_BRK_ROOM = 1 << 30


@dataclass(kw_only=True)
class GlibcHeap(Heap):
    memory: Memory
    cached: I64

    def size_now(self, address: int) -> int:
        if address % HEADER:
            return 0
        head = self.memory.word(address - 8)
        size = head & ~FLAGS
        if size < SMALLEST_CHUNK or head & (8 | IS_MMAPPED) or address in self.cached:
            return 0
        return size - 8 if self.memory.word(address + size - 8) & PREV_INUSE else 0


class Reader:
    def __init__(self, target: Target, layout: Layout, bias: int, main: int) -> None:
        self._target, self._memory, self._layout = target, target.memory, layout
        self._parameters = arenas.read_parameters(target.memory, layout, bias)
        self._arenas, _ = arenas.read_arenas(target.memory, main)
        self._types = BlockTypes(target)
        self._parts: list[tuple[np.ndarray, ...]] = []
        self._gaps: list[tuple[int, int]] = []

    def read(self) -> Heap:
        memory, main = self._memory, self._arenas[0]
        segments = [s for each in self._arenas[1:] for s in arenas.thread_segments(memory, each)]
        if main.top_bytes and main.contiguous:
            base = self._parameters.sbrk_base
            end = main.top + main.top_bytes
            later = (r.start for r in memory.regions if r.start >= end and r.path != "[heap]")
            end = min(next(later, end), end + _BRK_ROOM)
            segments.append(Segment(base + -base % HEADER, main.top, (base, end), main=True))
        for segment in segments:
            walk = Walk(memory, segment)
            for blocks in walk.blocks():
                self._add(blocks)
            self._gaps += walk.gaps
        spans = Spans.of(segment.owned for segment in segments)
        private = (r[:2] for r in memory.regions if r.anonymous and r.writable and r.private)
        rest = Spans.of(private) - union([spans, *(each.spans for each in self._target.modules)])
        mapped = MappedChunks(memory, rest, self._parameters.mapped_bytes)
        for address, end in mapped.found.values():
            block = [address], [end - address + HEADER], [memory.word(address)]
            self._add(Blocks(*map(np.array, block)))
        self._parts.sort(key=lambda part: part[0][0])
        addresses, sizes, types = map(np.concatenate, zip(*self._parts, strict=True))
        caches = Caches(memory, self._layout.masked_links, addresses, sizes)
        caches.find(self._arenas, self._parameters.tcache_count)
        scanned = sizes - 8
        scanned[caches.tcaches] = 0
        used = ~caches.free
        return GlibcHeap(
            name=self._layout.name,
            managed=False,
            spans=(spans | mapped.spans) - Spans.of(self._gaps),
            addresses=addresses[used],
            sizes=sizes[used],
            scanned=scanned[used],
            types=types[used],
            type_table=self._types.table,
            hidden=Spans.of([(main.address, main.address + arenas.ARENA_BYTES)]),
            memory=memory,
            cached=addresses[caches.free][:1000],
        )

    def _add(self, blocks: Blocks) -> None:
        if len(blocks.addresses):
            sizes = blocks.sizes.astype(np.min_scalar_type(blocks.sizes.max()))
            types = self._types.of(blocks.sizes, blocks.first_words)
            self._parts.append((blocks.addresses, sizes, types))
