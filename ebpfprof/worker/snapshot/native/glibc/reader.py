"""Puts the arenas, the mapped chunks and the caches together into one heap."""

import numpy as np

from ebpfprof.common import text
from ebpfprof.worker.snapshot.heap import Heap, Rank, Roots
from ebpfprof.worker.snapshot.native._blocks import Blocks, BlockTable
from ebpfprof.worker.snapshot.native.glibc.arenas import (
    Arena,
    Segment,
    read_parameters,
    thread_segments,
)
from ebpfprof.worker.snapshot.native.glibc.caches import Caches
from ebpfprof.worker.snapshot.native.glibc.chunks import Walk
from ebpfprof.worker.snapshot.native.glibc.heap import GlibcHeap
from ebpfprof.worker.snapshot.native.glibc.layout import FLAGS, HEADER, PREV_INUSE, Layout
from ebpfprof.worker.snapshot.native.glibc.mapped import MappedChunks, first_headers
from ebpfprof.worker.snapshot.objects import union
from ebpfprof.worker.snapshot.spans import Spans
from ebpfprof.worker.snapshot.target import Target

DAMAGED = "damaged parts of the heap"
_ROOM_TO_GROW = 1 << 30
_MOST_FOREIGN_BREAKS = 1 << 12


class Reader:
    def __init__(self, target: Target, layout: Layout, bias: int, arenas: list[Arena]) -> None:
        self._target, self._memory = target, target.memory
        self._layout, self._bias, self._arenas = layout, bias, arenas
        self._parameters = read_parameters(target.memory, layout, bias)
        self._table = BlockTable(target)
        self._gaps: list[tuple[int, int]] = []

    def read(self) -> Heap:
        memory, main, parameters = self._memory, self._arenas[0], self._parameters
        owned = [self._read_brk(), *map(self._read_thread_arena, self._arenas[1:])]
        memory.refresh()
        rest = self._private() - union(owned)
        mapped = self._read_mapped(rest)
        if not main.contiguous(memory):
            owned[0] |= self._read_fallback_mappings(rest - mapped)
        if gaps := Spans.of(self._gaps):
            self._not_read(f"{text.size(gaps.size)} of its arenas")

        addresses, sizes, types = self._table.columns()
        caches = Caches(memory, self._layout.masked_links, addresses, sizes)
        caches.find(self._arenas, parameters.tcache_count)
        # A block's last word is the first of the next chunk's header.
        scanned = sizes - sizes.dtype.type(8)
        scanned[caches.tcaches] = 0
        used, spans = ~caches.free, union([*owned, mapped]) - gaps
        return GlibcHeap(
            name=self._layout.name,
            managed=False,
            spans=spans,
            addresses=addresses[used],
            sizes=sizes[used],
            scanned=scanned[used],
            types=types[used],
            type_table=self._table.types,
            roots=[self._pointers_in(gaps, spans)],
            hidden=Spans.of([(main.address, main.end)]) | gaps,
            memory=memory,
            masked_links=self._layout.masked_links,
            trim_threshold=parameters.trim_threshold,
            tcache_keys=caches.keys(),
            in_tcaches=caches.in_tcaches,
            arenas=self._arenas,
            arena_spans=owned,
        )

    def _private(self) -> Spans:
        regions = self._memory.regions
        return Spans.of(r[:2] for r in regions if r.anonymous and r.writable and r.private)

    def _not_read(self, what: str) -> None:
        self._target.problems.append(
            f"The heap of {self._layout.name} is damaged or changed too fast: {what} could not be "
            "read. That memory is counted under other."
        )

    def _pointers_in(self, gaps: Spans, heap: Spans) -> Roots:
        pieces = self._memory.pieces(gaps & self._memory.residency.anonymous)
        found = [np.unique(words[heap.holds(words)]) for _, words in pieces]
        pointers = np.concatenate([np.zeros(0, np.int64), *found])
        return Roots(Rank.MAPPING, [DAMAGED].__getitem__, np.zeros_like(pointers), pointers)

    def _walk(self, segment: Segment) -> Walk:
        walk = Walk(self._memory, segment)
        for blocks in walk.blocks():
            self._table.add(blocks)
        self._gaps += walk.gaps
        return walk

    def _read_thread_arena(self, arena: Arena) -> Spans:
        segments = list(thread_segments(self._memory, arena))
        for segment in segments:
            self._walk(segment)
        owned = Spans.of(segment.owned for segment in segments)
        if not owned.holds(np.array([arena.address]))[0]:
            self._not_read("a part of a thread's arena")
        return owned

    def _read_brk(self) -> Spans:
        """A program's own calls of `sbrk` leave memory between the main arena's rows of chunks."""
        memory, main, start = self._memory, self._arenas[0], self._parameters.sbrk_base
        top = main.top(memory)
        end = next((high for low, high in self._private() if low <= start < high), 0)
        if not end or not (main.contiguous(memory) or self._in_brk(start)):
            return Spans.of()
        stop = top if start <= top < end else end
        if stop == top and self._in_brk(top):
            later = (region.start for region in memory.regions if region.start >= end)
            end = min(next(later, end), end + _ROOM_TO_GROW)
        start, owned = start + -start % HEADER, list[tuple[int, int]]()
        while start < stop and len(owned) < _MOST_FOREIGN_BREAKS:
            walk = self._walk(Segment(start, stop, (start, end), main=True))
            owned.append((start, walk.fence or end))
            start = walk.resume(walk.fence + -walk.fence % HEADER) if walk.fence else stop
        return Spans.of(owned)

    def _in_brk(self, address: int) -> bool:
        return bool((region := self._memory.region_at(address)) and region.path == "[heap]")

    def _read_fallback_mappings(self, rest: Spans) -> Spans:
        """Where `brk` fails, the main arena goes on in mappings that nothing lists."""
        memory, owned = self._memory, [(0, 0)]
        top = self._arenas[0].top(memory)
        top_end = top + (memory.word(top + 8) & ~FLAGS)
        for pages, heads in first_headers(memory, rest):
            for start in pages[(heads & FLAGS == PREV_INUSE) & (heads < rest.size)].tolist():
                end = stop = int(rest.ends[rest.ends.searchsorted(start, "right")])
                if start <= top < top_end <= end:
                    stop, end = top, top_end
                segment = Segment(start, stop, (start, end), main=True)
                new = start >= owned[-1][1]
                if new and len(Walk(memory, segment).convincing(np.array([start]))):
                    owned.append((start, self._walk(segment).fence or end))
        return Spans.of(owned)

    def _read_mapped(self, rest: Spans) -> Spans:
        def expected() -> int:
            return read_parameters(self._memory, self._layout, self._bias).mapped_chunks

        mapped = MappedChunks(self._memory, rest, before := expected())
        if mapped.missing > 0 and before == self._parameters.mapped_chunks == expected():
            self._not_read(f"{mapped.missing} of its mapped blocks")
        addresses, ends = np.array(sorted(mapped.found.values()), np.int64).reshape(-1, 2).T
        blocks = Blocks(addresses, ends - addresses + HEADER, self._memory.gather(addresses))
        self._table.add(blocks)
        return mapped.spans
