"""Lists the objects in pymalloc's pools and in native blocks, and the tables that they own."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ebpfprof.common.arrays import I64, Bools
from ebpfprof.runtimes.cpython.heap import layout as at
from ebpfprof.runtimes.cpython.heap import types
from ebpfprof.runtimes.cpython.heap.containers import Tables
from ebpfprof.runtimes.cpython.heap.interpreter import GENERATION_BYTES, GENERATIONS, Interpreter
from ebpfprof.runtimes.cpython.heap.pools import Blocks, Pools
from ebpfprof.runtimes.cpython.heap.types import BLOCK, NAMESPACE, Kind
from ebpfprof.runtimes.cpython.heap.words import (
    could_point,
    mapped_words,
    read_rows,
    read_runs,
    read_words,
)
from ebpfprof.worker.snapshot.heap import Heap
from ebpfprof.worker.snapshot.objects import slices, union
from ebpfprof.worker.snapshot.spans import Spans

MISSING = -1
_DEAD = -1
_BATCH = 1 << 17
_HEAD_WORDS = 6
_MOST_LINKED = 1 << 21
_BUFFERS = {Kind.BUFFER: 24, Kind.STREAM: 56}


class Inventory:
    """Blocks in ascending order. An object starts `header` bytes into its block."""

    def __init__(self, python: Interpreter, native: Sequence[Heap]) -> None:
        self._python, self._memory, self._types = python, python.memory, python.types
        pools = Pools(python.target, python.module)
        self.pools = pools.spans
        self.addresses: I64 = np.zeros(0, np.int64)
        self.sizes, self.types = np.zeros(0, np.int32), np.zeros(0, np.int32)
        self._add([self._classified(blocks) for blocks in pools.blocks()])
        self._add([part for heap in native for part in self._native_blocks(heap)])
        if not native:
            self._add([self._linked_objects()])
        self._claim_tables()
        foreign = ~self.pools.holds(self.addresses)
        kept = (self.types != _DEAD) & ~(foreign & (self.types == BLOCK))
        foreign &= self.types != BLOCK
        starts = self.addresses[foreign]
        self.spans = self.pools | Spans(starts, starts + self.sizes[foreign])
        self.addresses, self.sizes = self.addresses[kept], self.sizes[kept]
        self.types = self.types[kept].astype(np.min_scalar_type(len(self._types.all)))

    def find(self, pointers: I64) -> I64:
        """The index of the block that each points into, or `MISSING`."""
        if not len(self.addresses):
            return np.full(len(pointers), MISSING)
        nearest = self.addresses.searchsorted(pointers, "right") - 1
        inside = pointers - self.addresses[nearest] < self.sizes[nearest]
        return np.where(inside, nearest, MISSING)

    def objects(self, indexes: I64) -> I64:
        """The addresses that references to them hold."""
        objects: I64 = self.addresses[indexes] + self._types.column("header")[self.types[indexes]]
        return objects

    def having(self, flags: Bools) -> Iterator[I64]:
        """Batches of the indexes of the blocks whose types have the flag."""
        flags, waiting = np.append(flags, False), []  # The last is for those that are dead.
        for part in slices(len(self.types)):
            waiting.append(part.start + np.flatnonzero(flags[self.types[part]]))
            if sum(map(len, waiting)) >= _BATCH or part.stop >= len(self.types):
                if len(batch := np.concatenate(waiting)):
                    yield batch
                waiting = []

    def of_kind(self, *kinds: Kind) -> Iterator[I64]:
        return self.having(np.isin(self._types.column("kind"), kinds))

    def tables(self, indexes: I64, kind: Kind | None) -> list[Tables]:
        """Of containers of one kind. Without a kind, those of the instances' attributes."""
        containers, objects = self._python.containers, self.objects(indexes)
        if kind is None:
            return containers.of_instances(
                objects, self._types.column("address")[self.types[indexes]]
            )
        readers: dict[Kind, Callable[[I64], list[Tables]]] = {
            Kind.LIST: containers.of_lists,
            Kind.DICT: containers.of_dicts,
            Kind.SET: containers.of_sets,
            Kind.DEQUE: containers.of_deques,
        }
        return readers[kind](objects)

    def _add(self, parts: list[tuple[I64, np.ndarray, np.ndarray]]) -> None:
        if not any(len(addresses) for addresses, _, _ in parts):
            return
        columns = zip((self.addresses, self.sizes, self.types), *parts, strict=True)
        self.addresses, self.sizes, self.types = map(np.concatenate, columns)
        parts.clear()
        if (self.addresses[1:] <= self.addresses[:-1]).any():
            order = self.addresses.argsort(kind="stable")
            self.addresses = self.addresses[order]
            self.sizes, self.types = self.sizes[order], self.types[order]

    def _classified(self, blocks: Blocks) -> tuple[I64, np.ndarray, np.ndarray]:
        """An object is a reference count and a type, after the header that the type asks for."""
        found, left = np.zeros(len(blocks.places), np.int32), np.arange(len(blocks.places))
        for header in (0, at.GC_HEADER, 2 * at.GC_HEADER):
            places = blocks.places[left] + header // 8
            counts, pointers = blocks.words[places], blocks.words[places + 1]
            alive = self._python.is_count(counts)
            # From 3.14 the count of an object on a free list links it to the next.
            dead = counts == 0
            if self._python.minor >= 14:
                untracked = blocks.words[places - 2] == 0 if header else blocks.sizes[left] <= 64
                dead |= ~alive & untracked
            likely = np.flatnonzero((alive | dead) & could_point(pointers) & (pointers & 7 == 0))
            likely = likely[blocks.sizes[left[likely]] >= header + at.BODY]
            numbers = self._types.numbers(pointers[likely])
            numbers[self._types.column("header")[numbers] != header] = BLOCK
            listed = self._types.column("free_listed")[numbers]
            found[left[likely]] = np.where(alive[likely], numbers, _DEAD * listed)
            left = left[found[left] == BLOCK]
        return blocks.addresses, _narrow(blocks.sizes), found

    def _native_blocks(self, heap: Heap) -> Iterator[tuple[I64, np.ndarray, np.ndarray]]:
        for part in slices(len(heap.addresses)):
            addresses, sizes = heap.addresses[part], heap.sizes[part].astype(np.int64)
            apart = self.pools.covered(addresses, addresses + sizes - at.BODY) == 0
            yield self._classified(self._blocks_at(addresses[apart], sizes[apart]))

    def _blocks_at(self, addresses: I64, sizes: I64) -> Blocks:
        words = read_rows(self._memory, addresses, _HEAD_WORDS).ravel()
        return Blocks(addresses, sizes, words, _HEAD_WORDS * np.arange(len(addresses)))

    def _linked_objects(self) -> tuple[I64, np.ndarray, np.ndarray]:
        """The containers outside the pools, which only the collector's lists lead to."""
        memory, column = self._memory, self._types.column
        heads = self._python.generations + GENERATION_BYTES * np.arange(GENERATIONS)
        waiting, seen = read_words(memory, heads).tolist(), set(heads.tolist())
        for indexes in self.having(column("header") > 0):
            links = read_words(memory, self.objects(indexes) - at.GC_HEADER)
            waiting += links[~self.pools.holds(links)].tolist()
        for link in waiting:
            while (link := link & ~7) not in seen and len(seen) < _MOST_LINKED:
                if link <= 0 or self.pools.holds(np.array(link)):
                    break
                seen.add(link)
                link = memory.word(link)
        objects = np.array(sorted(seen - set(heads.tolist())), np.int64) + at.GC_HEADER
        numbers = self._types.of_objects(objects)
        objects, numbers = (each[column("header")[numbers] > 0] for each in (objects, numbers))
        items = read_words(memory, objects + at.LENGTH).clip(0, 1 << 32)
        sizes = (column("header") + column("size"))[numbers] + items * column("item_size")[numbers]
        starts = objects - column("header")[numbers]
        return self._unlisted(starts, sizes, numbers)

    def _unlisted(self, starts: I64, sizes: I64, numbers: I64) -> tuple[I64, np.ndarray, I64]:
        """Those of these blocks, which no allocator has listed, that overlap nothing known."""
        starts, order = np.unique(starts, return_index=True)
        sizes, numbers = sizes[order], numbers[order]
        ends = starts + sizes
        taken = union([self.pools, *(module.spans for module in self._python.target.modules)])
        free = (sizes > 0) & (sizes <= 8 * mapped_words(self._memory, starts))
        free &= (taken.covered(starts, ends) == 0) & (ends <= np.append(starts[1:], 1 << 62))
        free &= self.addresses.searchsorted(starts) == self.addresses.searchsorted(ends)
        return starts[free], _narrow(sizes[free]), numbers[free].astype(np.int32)

    def _claim_tables(self) -> None:
        """A table is known only by its owner. What it holds may look like an object's head."""
        memory, column, unlisted = self._memory, self._types.column, []

        def claim(indexes: I64, kind: Kind | None, pointers: I64, number: int) -> None:
            found = self._retype(indexes, pointers, number)
            missed = indexes[(found == MISSING) & (pointers != 0)]
            for tables in self.tables(missed, kind) if len(missed) else ():
                sizes = tables.starts + 8 * tables.counts - tables.blocks
                unlisted.append((tables.blocks, sizes, np.full(len(sizes), number)))

        for kind, field, number in (
            (Kind.LIST, at.LIST_ITEMS, types.LIST_ITEMS),
            (Kind.SET, at.SET_TABLE, types.SET_TABLE),
        ):
            for indexes in self.of_kind(kind):
                claim(indexes, kind, read_words(memory, self.objects(indexes) + field), number)
        for indexes in self.of_kind(Kind.DICT):
            keys, values = read_rows(memory, self.objects(indexes) + at.DICT_KEYS, 2).T
            claim(indexes, Kind.DICT, keys * (values == 0), types.DICT_KEYS)
            claim(indexes, Kind.DICT, values, types.VALUES)
        for indexes in self.of_kind(Kind.DEQUE):
            for owners, blocks, starts, counts, _ in self.tables(indexes, Kind.DEQUE):
                missed = self._retype(indexes[owners], blocks, types.DEQUE_BLOCK) == MISSING
                sizes = (starts + 8 * counts + 8 - blocks)[missed]
                unlisted.append((blocks[missed], sizes, np.full(len(sizes), types.DEQUE_BLOCK)))
        for kind, field in _BUFFERS.items():
            for indexes in self.of_kind(kind):
                pointers = read_words(memory, self.objects(indexes) + field)
                self._retype(indexes, pointers, types.BUFFER)
        if "managed_values" in self._python.at:
            for indexes in self.having(column("managed_dict") > 0):
                values = self._python.containers.values_of(self.objects(indexes))
                claim(indexes, None, values, types.VALUES)
        self._mark_namespaces()
        if unlisted:
            self._add([self._unlisted(*map(np.concatenate, zip(*unlisted, strict=True)))])

    def _retype(self, owners: I64, pointers: I64, number: int) -> I64:
        """Returns the blocks that the pointers lead to."""
        found = self.find(pointers)
        # Small sets and inline values lie inside an object.
        apart = (found != MISSING) & (found != owners)
        if number == types.VALUES and self._python.minor >= 13:
            apart &= pointers == self.addresses[found]
        self.types[found[apart]] = number
        return found

    def _mark_namespaces(self) -> None:
        """The keys of these dicts are names, and those of all others are data."""
        memory, column = self._memory, self._types.column
        for indexes in self.having(column("dict_at") != 0):
            slots = self.objects(indexes) + column("dict_at")[self.types[indexes]]
            self.types[self._plain_dicts(read_words(memory, slots))] = NAMESPACE
        for indexes in self.of_kind(Kind.THREAD_LOCAL):
            # It has a dict with a dict for each thread. Its fourth word is its keyword arguments.
            for run in read_runs(memory, self.objects(indexes) + 40, np.full(len(indexes), 2)):
                dicts = self.objects(self._plain_dicts(run.words))
                values = self._python.containers.entries(dicts).values
                self.types[self._plain_dicts(values)] = NAMESPACE

    def _plain_dicts(self, pointers: I64) -> I64:
        found = self.find(pointers[(pointers != 0) & (pointers & 7 == 0)])
        found = found[(found != MISSING) & (self.types[found] != _DEAD)]
        numbers, column = self.types[found], self._types.column
        plain = (column("kind") == Kind.DICT) & (column("free_listed") > 0)
        return np.extract(plain[numbers], found)


def _narrow(sizes: I64) -> np.ndarray:
    return sizes.astype(np.int32) if sizes.max(initial=0) < 1 << 31 else sizes
