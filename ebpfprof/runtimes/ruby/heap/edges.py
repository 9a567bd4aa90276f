"""Collects the edges between objects."""

from collections.abc import Iterator
from enum import IntEnum

import numpy as np

from ebpfprof.arch import ABI, PAGE_SIZE
from ebpfprof.common.arrays import I64
from ebpfprof.runtimes.ruby.heap.blocks import Blocks
from ebpfprof.runtimes.ruby.heap.machine import Machine
from ebpfprof.runtimes.ruby.heap.reading import DELETED_HASH

_MOST_WAITING = 1 << 17


class Row(IntEnum):
    """What an array consists of, and its width in words."""

    VALUE = 1
    PAIR = 2
    """A small Hash's key and value."""
    ENTRY = 3
    """An st_table's hash, key and value."""


class Edges:
    def __init__(self, machine: Machine, blocks: Blocks) -> None:
        self._machine, self._blocks = machine, blocks
        self._batches: list[tuple[I64, I64]] = []
        self._waiting: dict[Row, list[tuple[I64, I64, I64]]] = {row: [] for row in Row}
        self._waiting_count = 0
        self._transient, _ = machine.transient_heap()

    def add(self, parents: I64, children: I64) -> None:
        """Leaves out the values that are no pointers, such as nil and small Integers."""
        pointers = (children & 7 == 0) & (children >= PAGE_SIZE) & (children < ABI.user_space_end)
        if len(chosen := np.flatnonzero(pointers)):
            self._batches.append((parents[chosen], children[chosen]))

    def rows(self, row: Row, parents: I64, rows: I64) -> None:
        if row == Row.VALUE:
            self.add(parents, rows[:, 0])
            return
        used = rows[:, 0] != (DELETED_HASH if row == Row.ENTRY else self._machine.layout.undefined)
        self.add(parents[used].repeat(2), rows[used, -2:].reshape(-1))

    def buffers(self, owners: I64, addresses: I64, name: str | None) -> None:
        """Blocks that hold only what the reader says they do."""
        if len(owners):
            known = self._blocks.claim(addresses, name)
            self.add(owners[known], addresses[known])

    def later(self, row: Row, owners: I64, starts: I64, counts: I64) -> None:
        """Arrays outside the slots. The more are read at once, the fewer reads that takes."""
        if len(self._transient) and (young := self._transient.holds(starts)).any():
            self._read_transient(row, owners[young], starts[young], counts[young])
            owners, starts, counts = owners[~young], starts[~young], counts[~young]
        if len(owners):
            self._waiting[row].append((owners, starts, counts))
            self._waiting_count += len(owners)
        if self._waiting_count > _MOST_WAITING:
            self._read_waiting()

    def take(self, finish: bool = True) -> list[tuple[I64, I64]]:
        """The batches since the last call. Unless it is to finish, some arrays go on waiting."""
        if finish:
            self._read_waiting()
        batches, self._batches = self._batches, []
        return batches

    def _read_transient(self, row: Row, owners: I64, starts: I64, counts: I64) -> None:
        """These cannot wait, as the next collection gives their memory to others. The word before
        each says whose it is."""
        which, rows = self._machine.reader.rows(starts, counts, row)
        own = (self._machine.memory.gather(starts - 8) == owners)[which]
        self.rows(row, owners[which[own]], rows[own])

    def _read_waiting(self) -> None:
        for row, waiting in self._waiting.items():
            if waiting:
                owners, starts, counts = map(np.concatenate, zip(*waiting, strict=True))
                waiting.clear()
                for which, rows in self._machine.reader.row_batches(starts, counts, row):
                    self.rows(row, owners[which], rows)
        self._waiting_count = 0


class EdgeStore:
    """Keeps edges in half the space, and gives each batch up as soon as it has been used."""

    def __init__(self) -> None:
        self._batches: list[list[tuple[int, np.ndarray]]] = []

    def extend(self, batches: list[tuple[I64, I64]]) -> None:
        self._batches += [[_packed(column) for column in batch] for batch in batches]

    def __iter__(self) -> Iterator[tuple[I64, I64]]:
        while self._batches:
            parents, children = (
                base + (words.astype(np.int64) << 3) for base, words in self._batches.pop()
            )
            yield parents, children


def _packed(addresses: I64) -> tuple[int, np.ndarray]:
    base = int(addresses.min())
    words = addresses - base >> 3
    return base, words.astype(np.min_scalar_type(words.max()))
