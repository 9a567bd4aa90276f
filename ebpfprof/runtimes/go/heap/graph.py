"""Reads the pointers between objects while the program goes on changing them.

The spans are read before and after the objects. The objects that are new by then are read last, so
a pointer to a list's new head, or to a slice's new array, still leads to what lies behind it.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I32, I64, U32, Bools, batches, ranges
from ebpfprof.runtimes.go.heap.bitmaps import Bitmaps
from ebpfprof.runtimes.go.heap.spans import PAGE, SpanTable
from ebpfprof.worker.snapshot.memory import Memory
from ebpfprof.worker.snapshot.objects import NOWHERE
from ebpfprof.worker.snapshot.spans import Spans

PIECE = 1 << 20
_BATCH = 1 << 16
_GAP = 8 * PAGE
"""What is cheaper to read than to skip."""


class _Piece(NamedTuple):
    start: int
    words: I32
    """The places of the pointers, counted from `start`."""
    values: I64
    tagged: I32
    """The pointers that could be the second word of an interface."""
    tags: I64


def read_pieces(memory: Memory, spans: Spans) -> Iterator[tuple[int, I64]]:
    """Words that cover the spans, and the small gaps between them. No piece is in two arenas."""
    for start, end in Spans(spans.starts, spans.ends + _GAP):
        for base in range(start - start % PIECE, end - _GAP, PIECE):
            first = max(start, base)
            yield first, memory.array(first, (min(end - _GAP, base + PIECE) - first) // 8, np.int64)


def pointing_into(words: I64, spans: Spans) -> I64:
    """The indexes of such words."""
    if not len(spans):
        return np.zeros(0, np.int64)
    low, width = spans.starts[0], np.uint64(spans.ends[-1] - spans.starts[0])
    near = np.flatnonzero((words - low).view(np.uint64) < width)
    return near if len(spans) == 1 else near[spans.holds(words[near])]


class Graph:
    """Object `n` has `counts[n]` edges from `firsts[n]` on, in the order of its words."""

    def __init__(
        self,
        memory: Memory,
        bitmaps: Bitmaps,
        before: SpanTable,
        read_table: Callable[[], SpanTable],
        native: Spans,
    ) -> None:
        self._memory, self._bitmaps, self._native = memory, bitmaps, native
        pieces = list(self._read(before, before.scanned))
        memory.refresh()
        self.table = table = read_table()
        newer = table.newer_than(before)
        changed = np.zeros(len(table.starts), np.bool_)
        changed[table.span_at(table.addresses[newer])] = True
        later = list(self._read(table, changed & table.scanned))

        self.sizes = table.of_objects(table.sizes.astype(np.min_scalar_type(table.sizes.max())))
        self.scanned: Bools = table.of_objects(table.scanned)
        self.headers: Bools = table.of_objects(bitmaps.headers(table))
        self.firsts, self.counts = np.zeros((2, len(newer)), np.int32)
        most = sum(len(piece.words) for piece in pieces + later)
        self.targets: I32 = np.empty(most, np.int32)
        self.words: U32 = np.empty(most, np.uint32)
        """The place of each edge in its object, after any header."""
        self.to_start: Bools = np.empty(most, np.bool_)
        self.to_native: list[tuple[I64, I64]] = []
        """Objects, and their pointers to what C has allocated."""
        self._tags = [(np.zeros(0, np.int32), np.zeros(0, np.int64))]
        self._count = 0
        for waiting, wanted in ((pieces, ~newer & self.scanned), (later, newer)):
            waiting.reverse()
            while waiting:
                self._add(waiting.pop(), wanted)
        self._tagged, self._tag_values = map(np.concatenate, zip(*self._tags, strict=True))
        self._tags.clear()
        self.targets = self.targets[: self._count]

    def find(self, pointers: I64) -> tuple[I32, Bools]:
        """The object that each points into, and whether it points to its start."""
        found, offsets = self.table.find(pointers)
        return found, offsets == 8 * self.headers[found]

    def edges_of(self, objects: np.ndarray) -> Iterator[tuple[I32, I64]]:
        """Batches of sources and edges."""
        large = self.counts[objects] > _BATCH
        for source in objects[large].tolist():
            end = int(self.firsts[source] + self.counts[source])
            for first in range(self.firsts[source], end, _BATCH):
                edges = np.arange(first, min(first + _BATCH, end))
                yield np.full(len(edges), source, np.int32), edges
        objects = objects[~large]
        counts = self.counts[objects].astype(np.int64)
        for part in batches(counts, _BATCH):
            edges = ranges(self.firsts[objects[part]].astype(np.int64), counts[part])
            yield objects[part].repeat(counts[part]), edges

    def tags(self, edges: I64) -> I64:
        """The word before each edge's own, if it could be a type or a table of methods; else 0."""
        if not len(self._tagged):
            return np.zeros(len(edges), np.int64)
        places = self._tagged.searchsorted(edges.astype(np.int32)).clip(0, len(self._tagged) - 1)
        tags: I64 = self._tag_values[places] * (self._tagged[places] == edges)
        return tags

    def _read(self, table: SpanTable, chosen: Bools) -> Iterator[_Piece]:
        # The heap may have grown since the table was read.
        arenas = Spans(table.arenas.starts, table.arenas.ends + (1 << 30))
        into, wanted = arenas | self._native, Spans(table.starts[chosen], table.ends[chosen])
        for start, words in read_pieces(self._memory, wanted):
            pages = np.arange(start, start + 8 * len(words), PAGE)
            sizes = table.sizes[table.span_at(pages)] * wanted.holds(pages)
            found = pointing_into(words, into)
            found = found[sizes[found >> 10] > 0]
            found = found[self._bitmaps.are_pointers(start, words, found, sizes[found >> 10])]
            tags = words[found - 1]
            if len(found) and found[0] == 0:
                tags[0] = self._memory.word(start - 8)
            tagged = np.flatnonzero((tags >= 1 << 22) & (tags < 1 << 47) & (tags & 7 == 0))
            tagged = tagged[~arenas.holds(tags[tagged])]
            places = found.astype(np.int32)
            yield _Piece(start, places, words[found], tagged.astype(np.int32), tags[tagged])

    def _add(self, piece: _Piece, wanted: Bools) -> None:
        slots = piece.start + 8 * piece.words.astype(np.int64)
        sources, offsets = self.table.find(slots)
        targets, to_start = self.find(piece.values)
        offsets -= 8 * self.headers[sources]
        own = (sources != NOWHERE) & wanted[sources] & (offsets >= 0)
        if len(self._native) and (foreign := own & self._native.holds(piece.values)).any():
            self.to_native.append((self.table.addresses[sources[foreign]], piece.values[foreign]))
        # What has been freed since, such as a slice's old array, may have been replaced.
        freed = np.flatnonzero(own & (targets == NOWHERE))
        if len(freed := freed[self.table.arenas.holds(piece.values[freed])]):
            targets[freed], to_start[freed] = self.find(self._memory.gather(slots[freed]))
        kept = own & (targets != NOWHERE)
        tagged = kept[piece.tagged]
        places = kept.cumsum(dtype=np.int32)[piece.tagged[tagged]] + (self._count - 1)
        self._tags.append((places, piece.tags[tagged]))
        sources = sources[kept]
        new = slice(self._count, self._count + len(sources))
        self.targets[new], self.words[new] = targets[kept], offsets[kept] >> 3
        self.to_start[new] = to_start[kept]
        firsts = np.flatnonzero(np.diff(sources, prepend=NOWHERE))
        objects = sources[firsts]
        # A large object goes on from the last piece.
        self.firsts[objects] = self._count + firsts - self.counts[objects]
        self.counts[objects] += np.diff(firsts, append=len(sources)).astype(np.int32)
        self._count = new.stop
