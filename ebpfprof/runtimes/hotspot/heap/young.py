"""Reads the young generation. Eden is mostly garbage, so only what is pointed to is listed."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ebpfprof.common.arrays import I64, Bools, runs
from ebpfprof.runtimes.hotspot.heap.batch import Batch
from ebpfprof.runtimes.hotspot.heap.classes import Classes
from ebpfprof.runtimes.hotspot.heap.copy import Source, copy_of
from ebpfprof.runtimes.hotspot.heap.dying import FINALIZER, discount_dying
from ebpfprof.runtimes.hotspot.heap.objects import (
    Found,
    References,
    candidates,
    objects_at,
    references,
    walk,
)
from ebpfprof.worker.snapshot.forest import Forest
from ebpfprof.worker.snapshot.memory import PIECE_BYTES
from ebpfprof.worker.snapshot.pointers import Graph
from ebpfprof.worker.snapshot.spans import Spans

_WINDOW_BYTES = 1 << 23
_WORTH_A_COPY = 64
"""So many scattered objects take as long to read as a whole window."""
_LEVELS, _LEVELS_A_WINDOW = 100, 20


class Moved(Exception):
    """A collection has begun."""


class YoungGeneration:
    def __init__(
        self, classes: Classes, source: Source, eden: Spans, unmoved: Callable[[], bool]
    ) -> None:
        self._classes, self._source, self._eden, self._unmoved = classes, source, eden, unmoved
        self.batches: list[Batch] = []
        self._seen = defaultdict[int, I64](lambda: np.zeros(0, np.int64))
        """By the start of their window: the addresses in eden that have been looked at."""
        self._levels_left = _LEVELS + _LEVELS_A_WINDOW * (eden.size // _WINDOW_BYTES)

    def read(self, survivors: Spans, pointers: I64) -> None:
        """`pointers` are those from the roots and the old generation."""
        waiting = [pointers[self._eden.holds(pointers)]]
        for start, end in survivors:
            while start < end:
                found, held, start = walk(self._classes, self._source, start, end)
                waiting.append(self._add(found, held))
        while len(pointers := _distinct(np.concatenate(waiting))) and self._levels_left:
            waiting = [self._trace(pointers[part]) for part in runs(pointers & -_WINDOW_BYTES)]
        if len(pointers):
            self._sweep(pointers)
        discount_dying(self._classes, self._source, self._eden, self.batches)
        if not self._unmoved():
            raise Moved

    def _trace(self, level: I64) -> I64:
        """Follows pointers into one window as far as they stay in it. Returns the others."""
        start, source, others = int(level[0]) & -_WINDOW_BYTES, self._source, [level[:0]]
        end = start + _WINDOW_BYTES
        while len(level := level[self._are_new(level, start)]) and self._levels_left:
            self._levels_left -= 1
            seen = self._seen[start]
            self._seen[start] = np.insert(seen, seen.searchsorted(level), level)
            if len(level) > _WORTH_A_COPY:
                source = copy_of(source, start, end)
            limits = self._eden.ends[self._eden.ends.searchsorted(level)]
            found = objects_at(self._classes, source, level, limits)
            pointers = self._add(found, self._references(found, source, end))
            within = (pointers >= start) & (pointers < end)
            level = _distinct(pointers[within])
            others.append(pointers[~within])
        return np.concatenate([level, *others])

    def _are_new(self, addresses: I64, near: int) -> Bools:
        seen = self._seen[near & -_WINDOW_BYTES]
        new: Bools = np.append(seen, 0)[seen.searchsorted(addresses)] != addresses
        return new

    def _references(self, found: Found, part: Source, end: int) -> Iterator[References]:
        """`part` holds the memory up to `end`."""
        crossing = found.addresses + found.sizes > end
        if crossing.any():
            yield from references(self._classes, self._source, found.only(crossing))
        # A finalizer's reference holds its object only once a collection has found that dead.
        finalizers = found.addresses[found.types == self._classes.named(FINALIZER)]
        for each in references(self._classes, part, found.only(~crossing)):
            weak = each.offsets == self._classes.referent_offset
            yield each.only(~(weak & np.isin(each.owners, finalizers))) if len(finalizers) else each

    def _add(self, found: Found, held: Iterable[References]) -> I64:
        """Returns the objects' pointers into eden."""
        held = list(held)
        self.batches.append(Batch.of(self._classes, self._source, found, held))
        if not self._unmoved():
            raise Moved
        pointers = np.concatenate([found.addresses[:0], *(each.targets for each in held)])
        return pointers.compress(self._eden.holds(pointers))

    def _sweep(self, pointers: I64) -> None:
        """For a long linked list it is faster to read all of eden than to take a link at a time."""
        vm, first = self._classes.vm, len(self.batches)
        for start, limit in self._eden:
            while start < limit:
                end = min((start | PIECE_BYTES - 1) + 1, limit)
                piece = copy_of(self._source, start, end)
                found = candidates(self._classes, piece, start, end, limit)
                found = found.only(self._are_new(found.addresses, start))
                self._add(found, self._references(found, piece, end))
                start = end
        swept = self.batches[first:]
        addresses = np.concatenate([batch.addresses for batch in swept])
        if not len(addresses):
            return
        reached = _reached(addresses, swept, vm.pack(pointers))
        for index, batch in enumerate(swept, first):
            kept, reached = np.split(reached, [len(batch.addresses)])
            edges = [
                each.only(chosen)
                for each in batch.edges
                if (chosen := kept[batch.addresses.searchsorted(each.owners)]).any()
            ]
            columns = batch.addresses[kept], batch.types[kept], batch.sizes[kept]
            self.batches[index] = Batch(*columns, edges, batch.buffers)


def _distinct(values: I64) -> I64:
    values = np.sort(values)
    return values.compress(np.diff(values, prepend=0) != 0)


def _reached(addresses: np.ndarray, batches: list[Batch], pointers: np.ndarray) -> Bools:
    def find(wanted: np.ndarray) -> tuple[np.ndarray, Bools]:
        places = addresses.searchsorted(wanted).clip(max=len(addresses) - 1).astype(np.int32)
        return places, addresses[places] == wanted

    firsts, targets = np.zeros(len(addresses) + 1, np.int32), [np.zeros(0, np.int32)]
    for batch in (batch for batch in batches if batch.edges):
        owners, _, pointed = map(np.concatenate, zip(*batch.edges, strict=True))
        order = owners.argsort(kind="stable")
        children, known = find(pointed[order])
        np.add.at(firsts[1:], find(owners[order][known])[0], np.int32(1))
        targets.append(children[known])
    forest = Forest(Graph(firsts.cumsum(dtype=np.int32), np.concatenate(targets)))
    entries, known = find(pointers)
    forest.grow(np.zeros(known.sum(), np.int64), entries[known])
    return ~forest.unreached
