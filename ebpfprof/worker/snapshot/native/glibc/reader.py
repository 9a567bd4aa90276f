"""Puts the arenas, the mapped chunks and the caches together into one heap."""

from collections.abc import Iterator

import numpy as np

from ebpfprof.common import text
from ebpfprof.common.arrays import runs
from ebpfprof.worker.snapshot.heap import Heap, Rank, Roots
from ebpfprof.worker.snapshot.native._blocks import Blocks, BlockTable
from ebpfprof.worker.snapshot.native._shared import compacted, not_read, places
from ebpfprof.worker.snapshot.native.glibc.arenas import (
    Arena,
    Segment,
    read_parameters,
    thread_segments,
)
from ebpfprof.worker.snapshot.native.glibc.caches import Caches, possible_tcaches
from ebpfprof.worker.snapshot.native.glibc.chunks import Walk
from ebpfprof.worker.snapshot.native.glibc.heap import GlibcHeap
from ebpfprof.worker.snapshot.native.glibc.layout import FLAGS, HEADER, PREV_INUSE, Layout
from ebpfprof.worker.snapshot.native.glibc.mapped import (
    MappedChunks,
    first_headers,
    private_mappings,
)
from ebpfprof.worker.snapshot.objects import union
from ebpfprof.worker.snapshot.spans import Spans
from ebpfprof.worker.snapshot.target import Module, Target

DAMAGED = "damaged parts of the heap"
_ROOM_TO_GROW = 1 << 30
_MOST_FOREIGN_BREAKS = _MOST_STREAMS = 1 << 12
_STREAM = "56xq40xq"
"""`_IO_buf_base` and `_chain` of a `FILE`."""


class Reader:
    def __init__(self, target: Target, layout: Layout, module: Module, arenas: list[Arena]) -> None:
        self._target, self._memory = target, target.memory
        self._layout, self._module, self._arenas = layout, module, arenas
        self._parameters = read_parameters(target.memory, layout, module.bias)
        self._table = BlockTable(target)
        self._tcaches = [np.zeros(0, np.int64)]
        self._gaps: list[tuple[int, int]] = []

    def read(self) -> Heap:
        memory, main, parameters = self._memory, self._arenas[0], self._parameters
        owned = [self._read_brk(), *map(self._read_thread_arena, self._arenas[1:])]
        mapped = self._read_mapped(union(owned))
        if not main.contiguous(memory):
            rest = private_mappings(memory) - union([*owned, mapped])
            owned[0] |= self._read_fallback_mappings(rest)
        if gaps := Spans.of(self._gaps):
            not_read(self._target, self._layout.name, f"{text.size(gaps.size)} of its arenas")

        addresses, sizes, types = self._table.columns()
        caches = Caches(memory, self._layout.masked_links, addresses, sizes)
        caches.find(self._arenas, np.concatenate(self._tcaches), parameters.tcache_count)
        # A block's last word is the first of the next chunk's header.
        scanned = sizes - sizes.dtype.type(8)
        buffers = places(addresses, np.fromiter(self._stdio_buffers(), np.int64))
        scanned[caches.tcaches] = scanned[buffers[buffers >= 0]] = 0
        used, spans = ~caches.free, union([*owned, mapped]) - gaps
        return GlibcHeap(
            name=self._layout.name,
            managed=False,
            spans=spans,
            addresses=compacted(addresses, used),
            sizes=compacted(sizes, used),
            scanned=compacted(scanned, used),
            types=compacted(types, used),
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

    def _stdio_buffers(self) -> Iterator[int]:
        """Their unused parts keep old pointers, by which `stdout` would seem to hold things."""
        stream = self._memory.word(self._module.address_of("_IO_list_all") or 0)
        for _ in range(_MOST_STREAMS):
            if stream > 0:
                buffer, stream = self._memory.unpack(_STREAM, stream)
                yield buffer

    def _pointers_in(self, gaps: Spans, heap: Spans) -> Roots:
        pieces = self._memory.pieces(gaps & self._memory.residency.anonymous)
        found = [np.unique(words[heap.holds(words)]) for _, words in pieces]
        pointers = np.concatenate([np.zeros(0, np.int64), *found])
        return Roots(Rank.MAPPING, [DAMAGED].__getitem__, np.zeros_like(pointers), pointers)

    def _walk(self, segment: Segment) -> Walk:
        walk = Walk(self._memory, segment)
        for blocks in walk.blocks():
            self._table.add(blocks)
            self._tcaches.append(possible_tcaches(blocks, self._parameters.tcache_count))
        self._gaps += walk.gaps
        return walk

    def _read_thread_arena(self, arena: Arena) -> Spans:
        segments = list(thread_segments(self._memory, arena, self._parameters.heap_bytes))
        for segment in segments:
            self._walk(segment)
        owned = Spans.of(segment.owned for segment in segments)
        if not owned.holds(np.array([arena.address]))[0]:
            not_read(self._target, self._layout.name, "a part of a thread's arena")
        return owned

    def _read_brk(self) -> Spans:
        """A program's own calls of `sbrk` leave memory between the main arena's rows of chunks."""
        memory, main, start = self._memory, self._arenas[0], self._parameters.sbrk_base
        top = main.top(memory)
        end = next((high for low, high in private_mappings(memory) if low <= start < high), 0)
        if start and not end and main.contiguous(memory):
            not_read(self._target, self._layout.name, "its main arena")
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
        for pages, heads in first_headers(memory, rest & memory.residency.anonymous):
            first = (heads & FLAGS == PREV_INUSE) & (heads < rest.size)
            seconds = memory.gather((pages + heads - PREV_INUSE + 8)[first]) & ~PREV_INUSE
            followed = (seconds > 0) & (seconds < rest.size) & (seconds & FLAGS == 0)
            for start in pages[first][followed].tolist():
                end = stop = int(rest.ends[rest.ends.searchsorted(start, "right")])
                if start <= top < top_end <= end:
                    stop, end = top, top_end
                segment = Segment(start, stop, (start, end), main=True)
                new = start >= owned[-1][1]
                if new and len(Walk(memory, segment).convincing(np.array([start]))):
                    owned.append((start, self._walk(segment).fence or end))
        return Spans.of(owned)

    def _read_mapped(self, arenas: Spans) -> Spans:
        def count() -> int:
            return read_parameters(self._memory, self._layout, self._module.bias).mapped_chunks

        mapped, kept = MappedChunks(self._memory, arenas, count), self._target.kept
        if missing := mapped.search(kept.get(__name__, ())):
            not_read(self._target, self._layout.name, f"{missing} of its mapped blocks")
        kept[__name__] = list(mapped.found)
        addresses, ends = np.array(sorted(mapped.found.values()), np.int64).reshape(-1, 2).T
        blocks = Blocks(addresses, ends - addresses + HEADER, self._memory.gather(addresses))
        for between_arenas in runs(arenas.ends.searchsorted(addresses)):
            self._table.add(Blocks(*(column[between_arenas] for column in blocks)))
        return mapped.spans
