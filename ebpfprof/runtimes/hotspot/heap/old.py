"""Reads the old generation a piece at a time, while young collections go on."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.runtimes.hotspot.heap.batch import Batch
from ebpfprof.runtimes.hotspot.heap.classes import Classes
from ebpfprof.runtimes.hotspot.heap.objects import References, classes_at, present, walk
from ebpfprof.runtimes.hotspot.heap.spaces import Counts, read_counts
from ebpfprof.worker.snapshot.spans import Spans

_WITNESSES = 4


class Piece(NamedTuple):
    start: int
    end: int
    batch: Batch
    owners: I64
    offsets: I64
    """Of the references to objects that were not old, which each collection changes."""


class OldGeneration:
    def __init__(self, classes: Classes) -> None:
        self._classes, self._vm = classes, classes.vm
        self.pieces: list[Piece] = []
        self.pieces_read = 0
        self._spans = Spans.of()
        self._counts: Counts | None = None

    def read(self, spans: Spans, counts: Counts) -> bool:
        """Reads what is missing, and returns False as soon as there has been a collection."""
        self._forget_moved(spans, counts)
        self._spans, self._counts = spans, counts
        for start, end in spans - Spans.of(piece[:2] for piece in self.pieces):
            while start < end:
                self.pieces.append(self._read_piece(start, end))
                start, self.pieces_read = self.pieces[-1].end, self.pieces_read + 1
                if read_counts(self._vm) != counts:
                    return False
        return True

    def young_references(self) -> References:
        """As they are now."""
        vm, nothing = self._vm, np.zeros(0, np.int64)
        owners = np.concatenate([nothing, *(piece.owners for piece in self.pieces)])
        offsets = np.concatenate([nothing, *(piece.offsets for piece in self.pieces)])
        return present(vm, owners, offsets, vm.memory.gather(owners + offsets, vm.oop))

    def _read_piece(self, start: int, limit: int) -> Piece:
        found, references, end = walk(self._classes, self._vm.memory, start, limit)
        owners, offsets = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]

        def lasting() -> Iterator[References]:
            for each in references:
                # Most references are to a neighbour, which needs no search.
                far = np.flatnonzero((each.targets < start) | (each.targets >= limit))
                young = far[~self._spans.holds(each.targets[far])]
                owners.append(each.owners[young])
                offsets.append(each.offsets[young])
                yield References(*(np.delete(c, young) for c in each)) if len(young) else each

        batch = Batch.of(self._classes, self._vm.memory, found, lasting())
        return Piece(start, end, batch, np.concatenate(owners), np.concatenate(offsets))

    def _forget_moved(self, spans: Spans, counts: Counts) -> None:
        """A full collection moves everything, and a mixed one of G1 empties some regions."""
        if self._counts is None or counts.full_collections != self._counts.full_collections:
            self.pieces = []
            return
        emptied = self._spans - spans
        if self._vm.collector == "G1" and counts.collections - self._counts.collections > 1:
            emptied |= self._refilled()
        if len(emptied):
            self.pieces = [piece for piece in self.pieces if not self._touches(piece, emptied)]

    def _refilled(self) -> Spans:
        """The pieces whose last objects are gone, as after one collection emptied their region and
        the next one filled it again."""
        pieces = [piece for piece in self.pieces if len(piece.batch.addresses)]
        if not pieces:
            return Spans.of()
        last = [piece.batch.addresses[-_WITNESSES:] for piece in pieces]
        before = np.concatenate([piece.batch.types[-_WITNESSES:] for piece in pieces])
        now = classes_at(self._classes, self._vm.memory, self._vm.unpack(np.concatenate(last)))
        changed = np.arange(len(pieces)).repeat(list(map(len, last)))[now != before]
        return Spans.of(pieces[index][:2] for index in changed.tolist())

    def _touches(self, piece: Piece, emptied: Spans) -> bool:
        if emptied.covered(np.array([piece.start]), np.array([piece.end]))[0]:
            return True
        return any(emptied.holds(self._vm.unpack(e.targets)).any() for e in piece.batch.edges)
