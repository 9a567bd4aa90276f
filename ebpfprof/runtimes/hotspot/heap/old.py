"""Reads the old generation a piece at a time, while young collections go on."""

import itertools
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.runtimes.hotspot.heap.batch import Batch, Edges
from ebpfprof.runtimes.hotspot.heap.classes import Classes
from ebpfprof.runtimes.hotspot.heap.objects import References, classes_at, present, walk
from ebpfprof.runtimes.hotspot.heap.spaces import Counts, read_counts
from ebpfprof.worker.snapshot.spans import Spans

_WITNESSES = 4
_GRAIN_BITS = 17
"""Of packed addresses: the size of G1's smallest regions."""


class Piece(NamedTuple):
    start: int
    end: int
    batch: Batch
    young: list[References]
    """The references to objects that were not old, which each collection changes."""


class OldGeneration:
    def __init__(self, classes: Classes) -> None:
        self._classes, self._vm = classes, classes.vm
        self.pieces: list[Piece] = []
        self.pieces_read = 0
        self._spans = Spans.of()
        self._counts: Counts | None = None

    def read(self, spans: Spans, counts: Counts) -> bool:
        """Reads what is missing, and returns False as soon as there has been a collection."""
        self._catch_up(spans, counts)
        for start, end in spans - Spans.of(piece[:2] for piece in self.pieces):
            while start < end:
                self.pieces.append(self._read_piece(start, end))
                start, self.pieces_read = self.pieces[-1].end, self.pieces_read + 1
                if read_counts(self._vm) != counts:
                    return False
        return True

    def young_references(self) -> References:
        """As they are now."""
        slots = [each[:2] for piece in self.pieces for each in piece.young]
        nothing = np.zeros((2, 0), np.int64)
        return self._read_again(*np.concatenate([nothing, *slots], axis=1))

    def _read_piece(self, start: int, limit: int) -> Piece:
        found, references, end = walk(self._classes, self._vm.memory, start, limit)
        young: list[References] = []
        lasting = (self._set_aside(each, young, start, limit) for each in references)
        return Piece(start, end, Batch.of(self._classes, self._vm.memory, found, lasting), young)

    def _set_aside(
        self, found: References, young: list[References], start: int, end: int
    ) -> References:
        """Returns the references to old objects. The range is known to be old."""
        far = np.flatnonzero((found.targets < start) | (found.targets >= end))
        if not len(chosen := far[~self._spans.holds(found.targets[far])]):
            return found
        young.append(found.only(chosen))
        return References(*(np.delete(column, chosen) for column in found))

    def _catch_up(self, spans: Spans, counts: Counts) -> None:
        """A full collection moves everything, and a mixed one of G1 empties some regions."""
        emptied, before = self._spans - spans, self._counts
        self._spans, self._counts = spans, counts
        if before is None or counts.full_collections != before.full_collections:
            self.pieces = []
            return
        if self._vm.collector == "G1" and counts.collections - before.collections > 1:
            emptied |= self._refilled()
        if len(emptied) and self.pieces:
            lost = emptied.covered(*np.array([piece[:2] for piece in self.pieces]).T)
            self.pieces = list(itertools.compress(self.pieces, lost == 0))
            self._follow_moved(emptied)

    def _follow_moved(self, emptied: Spans) -> None:
        """Reads the references into emptied memory again."""
        vm = self._vm
        suspect = np.zeros((vm.end - vm.start >> 3 + _GRAIN_BITS) + 1, np.bool_)
        for start, end in emptied:
            first, last = vm.pack(np.array([start, end - 8])) >> _GRAIN_BITS
            suspect[first : last + 1] = True
        for piece in self.pieces:
            for index, edges in enumerate(piece.batch.edges):
                if (moved := suspect.take(edges.targets >> _GRAIN_BITS)).any():
                    offsets = 4 * edges.slots[moved].astype(np.int64)
                    now = self._read_again(vm.unpack(edges.owners[moved]), offsets)
                    new = Edges.of(vm, self._set_aside(now, piece.young, piece.start, piece.end))
                    columns = zip(edges.only(~moved), new, strict=True)
                    piece.batch.edges[index] = Edges(*map(np.concatenate, columns))

    def _read_again(self, owners: I64, offsets: I64) -> References:
        vm = self._vm
        return present(vm, owners, offsets, vm.memory.gather(owners + offsets, vm.oop))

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
