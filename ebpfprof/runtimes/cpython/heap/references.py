"""Finds the references that objects own. Weak ones, borrowed ones and stale words are left out."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from ebpfprof.common.arrays import I64, Bools
from ebpfprof.runtimes.cpython.heap import layout as at
from ebpfprof.runtimes.cpython.heap.frames import Frames
from ebpfprof.runtimes.cpython.heap.interpreter import Interpreter
from ebpfprof.runtimes.cpython.heap.inventory import Inventory
from ebpfprof.runtimes.cpython.heap.types import MASKED_WORDS, Kind
from ebpfprof.runtimes.cpython.heap.words import could_point, read_runs, read_words

Edges = Iterator[tuple[I64, I64]]
"""Batches of the indexes of blocks, and of what each points to."""

_ASCII = 1 << 6
_STRING_POINTERS = 40
_FRAMED = Kind.FRAME, Kind.GENERATOR, Kind.COROUTINE


class References:
    def __init__(self, python: Interpreter, inventory: Inventory, named: I64, rooted: I64) -> None:
        """`named` are classes that have roots, and `rooted` are frames whose variables do."""
        self._python, self._memory, self._inventory = python, python.memory, inventory
        self._column, self._frames = python.types.column, Frames(python)
        self._named, self._rooted = named, rooted
        self.to_themselves: Counter[int] = Counter()
        """By block. The graph has no such edges, but the reference counts include them."""

    def edges(self) -> Iterator[tuple[I64, I64]]:
        inventory = self._inventory
        for source in (self._of_tables, self._of_bodies, self._of_strings, self._of_frames):
            for indexes, pointers in source():
                blocks = inventory.addresses[indexes]
                near = np.flatnonzero((pointers - blocks).view(np.uint64) <= 2 * at.GC_HEADER)
                own = near[pointers[near] == inventory.objects(indexes[near])]
                self.to_themselves.update(blocks[own].tolist())
                yield blocks, pointers

    def _of_tables(self) -> Edges:
        """A table is read right after its owner, since it moves whenever it grows."""
        inventory = self._inventory
        with_values = self._column("inline_values" if self._python.minor >= 13 else "managed_dict")
        for kind in (Kind.LIST, Kind.DICT, Kind.SET, Kind.DEQUE, None):
            for indexes in inventory.of_kind(kind) if kind else inventory.having(with_values > 0):
                for tables in inventory.tables(indexes, kind):
                    if kind == Kind.DEQUE:
                        yield indexes[tables.owners], tables.blocks
                    elif kind == Kind.DICT and self._python.minor >= 13:
                        # Inline values belong to the instance.
                        blocks = inventory.addresses[inventory.find(tables.blocks)]
                        inline = (tables.starts == tables.blocks + 8) & (blocks != tables.blocks)
                        tables.counts[inline] = 0
                    for run in self._python.containers.words(tables):
                        yield indexes[run.numbers], run.words

    def _of_bodies(self) -> Edges:
        inventory, column = self._inventory, self._column
        kinds = column("kind")
        plain = np.isin(kinds, (Kind.LEAF, Kind.STRING)) & (column("on_heap") == 0)
        own_class = (column("on_heap") > 0) & ~np.isin(column("address"), self._named)
        for indexes in inventory.having(~plain & ~np.isin(kinds, (Kind.TABLE, *_FRAMED))):
            numbers, objects = inventory.types[indexes], inventory.objects(indexes)
            chosen = own_class[numbers]
            yield indexes[chosen], column("address")[numbers[chosen]]
            # The first word is the list of weak references from 3.12, and the values before that.
            managed = column("managed_dict")[numbers] > 0
            words = 2 if self._python.minor == 11 else 1
            starts = objects[managed] + at.MANAGED_DICT + 8 - 8 * words
            yield from self._read(indexes[managed], starts, starts + 8 * words)

            sizes = column("size")[numbers]
            varying = np.flatnonzero(
                ((column("item_size") % 8 == 0) * column("item_size"))[numbers]
            )
            lengths = read_words(self._memory, objects[varying] + at.LENGTH).clip(0, 1 << 32)
            sizes[varying] += lengths * column("item_size")[numbers[varying]]
            sizes[((kinds == Kind.BLOCK) | (column("fills_block") > 0))[numbers]] = 1 << 40
            starts = objects + at.BODY * (kinds != Kind.BLOCK)[numbers]
            yield from self._read(indexes, starts, objects + sizes, column("ignored")[numbers] >> 2)

    def _of_strings(self) -> Edges:
        """One that is not ASCII may own copies of itself in other encodings."""
        inventory, column = self._inventory, self._column
        for indexes in inventory.having((column("kind") == Kind.STRING) & (column("on_heap") == 0)):
            objects = inventory.objects(indexes)
            wide: Bools = read_words(self._memory, objects + at.STRING_STATE) & _ASCII == 0
            ends = objects[wide] + self._python.at["wide_text"]
            yield from self._read(indexes[wide], objects[wide] + _STRING_POINTERS, ends)

    def _of_frames(self) -> Edges:
        inventory, column, offsets = self._inventory, self._column, self._python.at
        inline = self._python.minor > 10
        for kind in _FRAMED:
            for indexes in inventory.of_kind(kind):
                objects, numbers = inventory.objects(indexes), inventory.types[indexes]
                if kind == Kind.FRAME:
                    frames = self._frames.of_objects(objects, inventory.sizes[indexes])
                    head = column("size")[numbers] - offsets["frame_locals"] if inline else 96
                elif inline:
                    frames, head = self._frames.of_generators(objects), offsets["generator_frame"]
                else:
                    frames, head = 0 * objects, column("size")[numbers]
                ignored = column("ignored")[numbers] >> 2
                yield from self._read(indexes, objects + at.BODY, objects + head, ignored)
                indexes, frames = indexes[frames != 0], frames[frames != 0]
                if inline:
                    ignored = np.full(len(frames), 1 << offsets["frame_previous"] // 8)
                    yield from self._read(indexes, frames, frames + 56, ignored)
                starts, ends = frames + offsets["frame_locals"], self._frames.ends(frames)
                if inline and kind != Kind.FRAME:
                    ends[self._frames.running(inventory.objects(indexes))] = 1 << 62
                for place in np.flatnonzero(np.isin(frames, self._rooted)).tolist():
                    if frame := self._frames.read(int(frames[place])):
                        starts[place] += 8 * len(self._python.names.variables(frame.code))
                yield from self._read(indexes, starts, ends)

    def _read(self, indexes: I64, starts: I64, ends: I64, ignored: I64 | None = None) -> Edges:
        """The pointers in a part of each block. `ignored` has a bit for each of its first words."""
        inventory = self._inventory
        ends = np.minimum(ends, inventory.addresses[indexes] + inventory.sizes[indexes])
        for run in read_runs(self._memory, starts, (ends - starts) >> 3):
            run = run.only(could_point(run.words))
            if ignored is not None:
                run = run.only(ignored[run.numbers] >> run.places.clip(0, MASKED_WORDS) & 1 == 0)
            yield indexes[run.numbers], run.words
