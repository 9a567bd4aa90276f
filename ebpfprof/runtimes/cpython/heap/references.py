"""Finds the references that objects own. Weak ones, borrowed ones and stale words are left out."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from ebpfprof.common.arrays import I64, ranges
from ebpfprof.runtimes.cpython.heap import layout as at
from ebpfprof.runtimes.cpython.heap import types
from ebpfprof.runtimes.cpython.heap.containers import key_entries
from ebpfprof.runtimes.cpython.heap.frames import Frames
from ebpfprof.runtimes.cpython.heap.interpreter import Interpreter
from ebpfprof.runtimes.cpython.heap.inventory import Inventory
from ebpfprof.runtimes.cpython.heap.owners import owned_by, read_tables
from ebpfprof.runtimes.cpython.heap.types import MASKED_WORDS, Kind
from ebpfprof.runtimes.cpython.heap.words import Blocks, Run, among, could_point, load, read_runs
from ebpfprof.worker.snapshot.objects import BATCH, slices

Edges = Iterator[tuple[I64, I64]]
"""Batches of the addresses of objects or blocks, and of what each points to."""

_LOADED_BYTES = 1024
_ENDLESS = 1 << 40
_ASCII = 1 << 6
_STRING_POINTERS = 40
_FRAMED = Kind.FRAME, Kind.GENERATOR, Kind.COROUTINE
_FRAME_FIELDS, _FRAME_FIELDS_310 = 56, 96
# Masks of the words that are hashes.
_OF_DICT, _OF_SET = (sum(1 << n for n in range(a, MASKED_WORDS, b)) for a, b in ((0, 3), (1, 2)))


class References:
    def __init__(
        self, python: Interpreter, inventory: Inventory, named: I64, rooted: I64, heavy: I64
    ) -> None:
        """`named` are classes that have roots, and `rooted` are frames whose variables do.
        `heavy` are objects that held much in earlier snapshots."""
        self._python, self._memory, self._inventory = python, python.memory, inventory
        self._column, self._frames = python.types.column, Frames(python)
        self._named, self._rooted, self._heavy = named, rooted, heavy
        self._waiting: defaultdict[int, list[I64]] = defaultdict(list)
        """By the type of their tables: the owners that are to be read together with those."""
        self.to_themselves: Counter[int] = Counter()
        """By object. The graph has no such edges, but the reference counts include them."""

    def edges(self) -> Edges:
        for source in (self._of_blocks, self._of_frames):
            for owners, pointers in source():
                if len(owners):
                    self.to_themselves.update(owners[owners == pointers].tolist())
                    yield owners, pointers

    def _of_blocks(self) -> Edges:
        listing, column = self._inventory.blocks, self._column
        kinds, on_heap = column("kind"), column("on_heap") > 0
        searched = ((kinds != Kind.LEAF) | on_heap) & ~np.isin(kinds, _FRAMED)
        unnamed = on_heap & ~np.isin(column("address"), self._named)
        for some in slices(len(listing.types)):
            numbers = listing.types[some].astype(np.int64)
            chosen = searched[numbers] & (
                (kinds[numbers] != Kind.TABLE) | (listing.extents[some] > 0)
            )
            indexes = some.start + chosen.nonzero()[0]
            numbers, sizes = numbers[chosen], listing.sizes[indexes].astype(np.int64)
            addresses = listing.addresses[indexes]
            for part, blocks in load(self._memory, addresses, sizes.clip(0, _LOADED_BYTES)):
                blocks, own = blocks._replace(sizes=sizes[part]), numbers[part]
                objects = blocks.addresses + column("header")[own]
                instances = unnamed[own].nonzero()[0]
                yield objects[instances], column("address")[own[instances]]
                yield from self._before_objects(blocks, own, objects)
                yield from self._inside(blocks, own, objects, listing.extents[indexes[part]])
                self._note_large_and_moved(blocks, own)
            yield from self._of_tables(BATCH if some.stop < len(listing.types) else 0)

    def _before_objects(self, blocks: Blocks, numbers: I64, objects: I64) -> Edges:
        """From 3.12 the first word is the list of weak references. Before that it is the values."""
        chosen = self._column("managed_dict")[numbers].nonzero()[0]
        for offset in (0, 8) if self._python.minor == 11 else (8,):
            words = blocks.field(chosen, offset)
            yield objects[chosen][words != 0], words[words != 0]

    def _inside(self, blocks: Blocks, numbers: I64, objects: I64, extents: np.ndarray) -> Edges:
        starts, ends, ignored = self._parts(blocks, numbers, extents)
        ends = np.minimum(ends, blocks.sizes)
        if len(long := (ends > _LOADED_BYTES).nonzero()[0]):
            base = blocks.addresses[long]
            yield from self._read(
                objects[long], base + starts[long], base + ends[long], ignored[long]
            )
            ends[long] = 0
        chosen = (ends - starts >= 8).nonzero()[0]
        counts, firsts = (ends - starts)[chosen] >> 3, blocks.places + (starts >> 3)
        places = ranges(firsts[chosen], counts)
        run = Run(chosen.repeat(counts), places, blocks.words[places])
        run = run.only(could_point(run.words))
        yield _unless_ignored(
            objects, run._replace(places=run.places - firsts[run.numbers]), ignored
        )

    def _parts(self, blocks: Blocks, numbers: I64, extents: np.ndarray) -> tuple[I64, I64, I64]:
        """The offsets between which a block has references, and a mask of the other words there."""
        column, python = self._column, self._python
        headers, kinds = column("header")[numbers], column("kind")[numbers]
        starts, ends = headers + at.BODY, headers + column("size")[numbers]
        ignored = (column("ignored") >> 2)[numbers]

        def field(chosen: I64, offset: I64 | int) -> I64:
            return blocks.field(chosen, headers[chosen] + offset)

        item_sizes = column("item_size") * (column("item_size") % 8 == 0)
        chosen = item_sizes[numbers].nonzero()[0]
        ends[chosen] += field(chosen, at.LENGTH).clip(0, 1 << 32) * item_sizes[numbers[chosen]]
        ends[column("fills_block")[numbers] > 0] = _ENDLESS
        starts[numbers == types.BLOCK] = 0

        # A string that is not ASCII may own copies of itself in other encodings.
        chosen = ((column("kind") == Kind.STRING) > column("on_heap"))[numbers].nonzero()[0]
        starts[chosen] = _STRING_POINTERS
        ends[chosen] = python.at["wide_text"] * (field(chosen, at.STRING_STATE) & _ASCII == 0)

        chosen = (kinds == Kind.SET).nonzero()[0]
        small = blocks.addresses[chosen] + headers[chosen] + at.SET_SMALL_TABLE
        table = (1 << at.SMALL_TABLE_WORDS) - 1 << (at.SET_SMALL_TABLE - at.BODY) // 8
        ignored[chosen] |= np.where(field(chosen, at.SET_TABLE) == small, table & _OF_SET, table)

        chosen = column("inline_values")[numbers].nonzero()[0]
        head = blocks.field(chosen, ends[chosen])
        ends[chosen] += 8 + 8 * at.inline_values(head)

        chosen = (kinds == Kind.TABLE).nonzero()[0]
        starts[chosen] = 8 * (extents[chosen] >> 8)
        ends[chosen] = starts[chosen] + 8 * (extents[chosen] & 0xFF)
        ignored[numbers == types.SET_TABLE] = _OF_SET
        chosen = (numbers == types.DICT_KEYS).nonzero()[0]
        offsets, counts, widths = key_entries(python.minor, lambda word: field(chosen, 8 * word))
        starts[chosen], ends[chosen] = offsets, offsets + 8 * counts * widths
        ignored[chosen] = _OF_DICT * (widths == 3)
        return starts, ends, ignored

    def _note_large_and_moved(self, blocks: Blocks, numbers: I64) -> None:
        listing = self._inventory.blocks
        for number, owners, pointers, counts in owned_by(self._python, blocks, numbers):
            found = listing.find(pointers)
            extents = pointers - listing.addresses[found] << 5 | counts
            same = (listing.types[found] == number) & (listing.extents[found] == extents)
            self._waiting[number].append(owners[~same | among(owners, self._heavy)])

    def _of_tables(self, least: int) -> Edges:
        """A table is read right after its owner, since it moves whenever it grows."""
        for number in [n for n, each in self._waiting.items() if sum(map(len, each)) >= least]:
            owners = np.concatenate(self._waiting.pop(number))
            for tables in read_tables(self._python, number, owners) if len(owners) else ():
                yield owners[tables.owners], tables.blocks
                for run in self._python.containers.words(tables):
                    yield owners[run.numbers], run.words

    def _of_frames(self) -> Edges:
        inventory, column, offsets = self._inventory, self._column, self._python.at
        inline = self._python.minor > 10
        for kind in _FRAMED:
            every = inventory.of_kind(kind)
            for indexes in (every[part] for part in slices(len(every))):
                objects, numbers = inventory.objects(indexes), inventory.blocks.types[indexes]
                limits = inventory.blocks.addresses[indexes] + inventory.blocks.sizes[indexes]
                head = column("size")[numbers]
                if kind == Kind.FRAME:
                    frames = self._frames.of_objects(objects, limits)
                    head = head - offsets["frame_locals"] if inline else _FRAME_FIELDS_310
                elif inline:
                    frames, head = self._frames.of_generators(objects), offsets["generator_frame"]
                else:
                    frames = 0 * objects
                ignored = column("ignored")[numbers] >> 2
                yield from self._read(objects, objects + at.BODY, objects + head, ignored)
                objects, frames, limits = (each[frames != 0] for each in (objects, frames, limits))
                ends = np.minimum(self._frames.ends(frames), limits)
                if inline:
                    ignored = np.full(len(frames), 1 << offsets["frame_previous"] // 8)
                    yield from self._read(objects, frames, frames + _FRAME_FIELDS, ignored)
                    if kind != Kind.FRAME:
                        ends = np.where(self._frames.running(objects), limits, ends)
                yield from self._read(objects, self._first_values(frames), ends, 0 * frames)

    def _first_values(self, frames: I64) -> I64:
        starts = frames + self._python.at["frame_locals"]
        for place in np.isin(frames, self._rooted).nonzero()[0].tolist():
            if frame := self._frames.read(int(frames[place])):
                starts[place] += 8 * len(self._python.names.variables(frame.code))
        return starts

    def _read(self, owners: I64, starts: I64, ends: I64, ignored: I64) -> Edges:
        for run in read_runs(self._memory, starts, ends - starts >> 3):
            yield _unless_ignored(owners, run.only(could_point(run.words)), ignored)


def _unless_ignored(owners: I64, run: Run, ignored: I64) -> tuple[I64, I64]:
    """`ignored` has a bit for each of a run's first words."""
    kept = (ignored[run.numbers] >> np.minimum(run.places, MASKED_WORDS) & 1 == 0).nonzero()[0]
    return owners[run.numbers[kept]], run.words[kept]
