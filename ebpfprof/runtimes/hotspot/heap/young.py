"""Reads the young generation. Eden is mostly garbage, so only what is pointed to is listed."""

from collections.abc import Callable, Iterable

import numpy as np

from ebpfprof.common.arrays import I64, Bools
from ebpfprof.runtimes.hotspot.heap.batch import Batch, Edges
from ebpfprof.runtimes.hotspot.heap.classes import Classes
from ebpfprof.runtimes.hotspot.heap.copy import Source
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

_DEEPEST_TRACE = 100


class Moved(Exception):
    """A collection has begun."""


class YoungGeneration:
    def __init__(self, classes: Classes, source: Source, unmoved: Callable[[], bool]) -> None:
        self._classes, self._source, self._unmoved = classes, source, unmoved
        self.batches: list[Batch] = []

    def read(self, survivors: Spans, eden: Spans, pointers: I64) -> None:
        """`pointers` are those from the roots and the old generation."""
        waiting = [pointers[eden.holds(pointers)]]
        for start, end in survivors:
            while start < end:
                found, held, start = walk(self._classes, self._source, start, end)
                waiting += self._add(found, held, eden)
        seen = np.zeros(0, np.int64)
        for _ in range(_DEEPEST_TRACE):
            level = _distinct(np.concatenate(waiting))
            level = level[np.append(seen, 0)[seen.searchsorted(level)] != level]
            if not len(level):
                return
            seen = np.insert(seen, seen.searchsorted(level), level)
            limits = eden.ends[eden.ends.searchsorted(level)]
            found = objects_at(self._classes, self._source, level, limits)
            held = references(self._classes, self._source, found)
            waiting = [level[:0], *self._add(found, held, eden)]
        self._sweep(eden, np.concatenate(waiting), seen)

    def _add(self, found: Found, held: Iterable[References], eden: Spans) -> list[I64]:
        """Returns the objects' pointers into eden."""
        held = list(held)
        self.batches.append(Batch.of(self._classes.vm, found, held))
        if not self._unmoved():
            raise Moved
        return [each.targets[eden.holds(each.targets)] for each in held]

    def _sweep(self, eden: Spans, pointers: I64, seen: I64) -> None:
        """For a long linked list it is faster to read all of eden than to take a link at a time."""
        classes, vm, first = self._classes, self._classes.vm, len(self.batches)
        for start, end in eden:
            for at in range(start, end, PIECE_BYTES):
                found, piece = candidates(classes, self._source, at, end)
                new = np.append(seen, 0)[seen.searchsorted(found.addresses)] != found.addresses
                within = found.addresses + found.sizes <= at + PIECE_BYTES
                found, crossing = found.only(new), found.only(new & ~within)
                held = [*references(classes, piece, found.only(within[new]))]
                self._add(found, [*held, *references(classes, self._source, crossing)], Spans.of())
        swept = self.batches[first:]
        addresses = np.concatenate([batch.addresses for batch in swept])
        if not len(addresses):
            return
        reached = _reached(addresses, swept, vm.pack(pointers))
        for index, batch in enumerate(swept, first):
            kept, reached = np.split(reached, [len(batch.addresses)])
            edges = [
                Edges(*(column[chosen] for column in each))
                for each in batch.edges
                if (chosen := kept[batch.addresses.searchsorted(each.owners)]).any()
            ]
            columns = batch.addresses[kept], batch.types[kept], batch.sizes[kept]
            self.batches[index] = Batch(*columns, edges)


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
