"""Lists the objects in pymalloc's pools and in native blocks, and the tables that they own."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.runtimes.cpython.heap import layout as at
from ebpfprof.runtimes.cpython.heap import types
from ebpfprof.runtimes.cpython.heap.interpreter import GENERATION_BYTES, GENERATIONS, Interpreter
from ebpfprof.runtimes.cpython.heap.listing import MISSING, Listing, classify
from ebpfprof.runtimes.cpython.heap.owners import POOLED_WORDS, owned_by, read_tables
from ebpfprof.runtimes.cpython.heap.pools import Pools
from ebpfprof.runtimes.cpython.heap.types import BLOCK, DEAD, NAMESPACE, Kind
from ebpfprof.runtimes.cpython.heap.words import (
    NOTHING,
    Blocks,
    load,
    mapped_words,
    read_rows,
    read_words,
)
from ebpfprof.worker.snapshot.heap import Heap
from ebpfprof.worker.snapshot.objects import slices, union
from ebpfprof.worker.snapshot.spans import Spans

_HEAD_BYTES = 512
_MOST_LINKED = 1 << 21
_BUFFERS = {Kind.BUFFER: 24, Kind.STREAM: 56, Kind.TYPE: 176}
"""The offsets of the pointers to data, or to a docstring."""
_LOCAL_DICTS = 40
_MODULE_DEFINITION, _STATE_SIZE = 24, 56


class Inventory:
    def __init__(self, python: Interpreter, native: Sequence[Heap]) -> None:
        self._python, self._memory, self._column = python, python.memory, python.types.column
        pools = Pools(python.target, python.module)
        self.pools = pools.spans
        self._small: list[tuple[int, I64, np.ndarray]] = []
        """The tables in the pools: their type, the pointers to them, and their words in use."""
        self._owners: defaultdict[int, list[I64]] = defaultdict(list)
        """Of the other tables, by their type."""
        self._namespaces, self._links = [NOTHING], None if native else [NOTHING]
        self.blocks = Listing.joined([self._listed(blocks) for blocks in pools.blocks()])
        foreign = Listing.of()
        for heap in native:
            foreign.insert(self._native_blocks(heap))
        if self._links is not None:
            foreign = self._linked_objects(np.concatenate(self._links))
        classes = self.objects(self.of_kind(Kind.TYPE, foreign), foreign)
        shared = read_words(self._memory, classes + python.at["shared_keys"])
        self._small.append((types.DICT_KEYS, shared, np.full(len(shared), POOLED_WORDS)))
        self._claim_small_tables()
        self._claim_large_tables(foreign)
        self._claim_buffers(foreign, pools.table)
        foreign.keep(foreign.types != BLOCK)
        self.spans = self.pools | Spans(foreign.addresses, foreign.addresses + foreign.sizes)
        self.blocks.insert(foreign)
        self.blocks.keep(self.blocks.types != DEAD)
        self._mark_namespaces()

    def objects(self, indexes: I64, among: Listing | None = None) -> I64:
        """The addresses that references to them hold."""
        blocks = among or self.blocks
        objects: I64 = blocks.addresses[indexes] + self._column("header")[blocks.types[indexes]]
        return objects

    def of_kind(self, kind: Kind, among: Listing | None = None) -> I64:
        numbers, flags = (among or self.blocks).types, self._column("kind") == kind
        found = (
            part.start + flags.take(numbers[part]).nonzero()[0] for part in slices(len(numbers))
        )
        return np.concatenate([NOTHING, *found])

    def _listed(self, blocks: Blocks) -> Listing:
        """Also notes what the objects own, while their words are at hand."""
        numbers = classify(self._python, blocks)
        for number, owners, pointers, counts in owned_by(self._python, blocks, numbers):
            small = self.pools.holds(pointers)
            self._small.append((number, pointers[small], counts[small].astype(np.uint8)))
            self._owners[number].append(owners[~small])
        chosen = self._column("dict_at")[numbers].nonzero()[0]
        offsets = (self._column("header") + self._column("dict_at"))[numbers[chosen]]
        dicts = blocks.field(chosen, offsets)
        self._namespaces.append(dicts[(dicts != 0) & (dicts & 7 == 0)])
        if self._links is not None:
            chosen = self._column("header")[numbers].nonzero()[0]
            links = blocks.field(chosen, self._column("header")[numbers[chosen]] - at.GC_HEADER)
            self._links.append(links[(links != 0) & ~self.pools.holds(links)])
        return Listing.of(blocks.addresses, blocks.sizes, numbers)

    def _native_blocks(self, heap: Heap) -> Listing:
        parts = []
        for part in slices(len(heap.addresses)):
            addresses, sizes = heap.addresses[part], heap.sizes[part].astype(np.int64)
            apart = self.pools.covered(addresses, addresses + sizes - at.BODY) == 0
            parts += self._heads(addresses[apart], sizes[apart])
        return Listing.joined(parts)

    def _heads(self, addresses: I64, sizes: I64) -> list[Listing]:
        loaded = load(self._memory, addresses, sizes.clip(0, _HEAD_BYTES))
        return [self._listed(blocks._replace(sizes=sizes[part])) for part, blocks in loaded]

    def _linked_objects(self, links: I64) -> Listing:
        """The containers outside the pools, which only the collector's lists lead to."""
        memory, column = self._memory, self._column
        heads = self._python.generations + GENERATION_BYTES * np.arange(GENERATIONS)
        seen = set(heads.tolist())
        for link in np.append(read_words(memory, heads), links).tolist():
            while (link := link & ~7) > 0 and link not in seen and len(seen) < _MOST_LINKED:
                if self.pools.holds(np.array(link)):
                    break
                seen.add(link)
                link = memory.word(link)
        objects = np.array(sorted(seen - set(heads.tolist())), np.int64) + at.GC_HEADER
        numbers = self._python.types.of_objects(objects)
        items = read_words(memory, objects + at.LENGTH).clip(0, 1 << 32)
        headers = column("header")[numbers]
        sizes = headers + column("size")[numbers] + items * column("item_size")[numbers]
        found = self._unlisted(objects - headers, sizes * (headers > 0), BLOCK, Listing.of())
        return Listing.joined(self._heads(found.addresses, found.sizes.astype(np.int64)))

    def _unlisted(self, starts: I64, sizes: I64, number: int, listed: Listing) -> Listing:
        """Those of these blocks, which no allocator has listed, that overlap nothing known."""
        starts, order = np.unique(starts, return_index=True)
        ends = starts + (sizes := sizes[order])
        taken = union([self.pools, *(module.spans for module in self._python.target.modules)])
        free = (sizes > 0) & (sizes <= 8 * mapped_words(self._memory, starts))
        free &= (taken.covered(starts, ends) == 0) & (ends <= np.append(starts[1:], 1 << 62))
        free &= listed.addresses.searchsorted(starts) == listed.addresses.searchsorted(ends)
        return Listing.of(starts[free], sizes[free], np.full(free.sum(), number))

    def _claim_small_tables(self) -> None:
        """The owner decides, since what a table holds may look like the head of an object."""
        blocks, minor = self.blocks, self._python.minor
        while self._small and len(blocks.addresses):
            number, pointers, counts = self._small.pop()
            found = blocks.find(pointers)
            firsts = pointers - blocks.addresses[found] >> 3
            own = found != MISSING
            # Values come after a prefix. From 3.13 they may also lie inside their instance.
            if minor >= 13 or number not in (types.VALUES, types.DICT_VALUES):
                own &= firsts == (number == types.DICT_VALUES)
            blocks.types[found[own]] = number
            blocks.extents[found[own]] = firsts[own] << 8 | counts[own]

    def _claim_large_tables(self, foreign: Listing) -> None:
        for number, batches in self._owners.items():
            owners, starts, sizes = np.concatenate(batches), [NOTHING], [NOTHING]
            for part in slices(len(owners)):
                for tables in read_tables(self._python, number, owners[part]):
                    found = foreign.find(tables.blocks)
                    own = found[found != MISSING]
                    if number == types.DICT_VALUES and self._python.minor >= 13:
                        own = own[foreign.addresses[own] == tables.blocks[found != MISSING]]
                    foreign.types[own] = number
                    starts.append(tables.blocks[found == MISSING])
                    sizes.append(
                        (tables.starts + 8 * tables.counts - tables.blocks)[found == MISSING]
                    )
            if len(missed := np.concatenate(starts)):
                foreign.insert(self._unlisted(missed, np.concatenate(sizes), number, foreign))
        self._owners.clear()

    def _claim_buffers(self, foreign: Listing, arenas: int) -> None:
        """They hold no references, but may hold what was in their memory before."""
        memory, listings = self._memory, (self.blocks, foreign)

        def objects(kind: Kind) -> I64:
            return np.concatenate(
                [self.objects(self.of_kind(kind, each), each) for each in listings]
            )

        pointers = [read_words(memory, objects(kind) + field) for kind, field in _BUFFERS.items()]
        definitions, states = read_rows(memory, objects(Kind.MODULE) + _MODULE_DEFINITION, 2).T
        pointers.append(states[read_words(memory, definitions + _STATE_SIZE) == 0])
        pointers.append(np.array([arenas]))
        for listing in listings:
            found = listing.find(buffers := np.concatenate(pointers))
            if len(listing.addresses):
                listing.types[found[listing.addresses[found] == buffers]] = types.BUFFER

    def _mark_namespaces(self) -> None:
        """The keys of these dicts are names, and those of all others are data."""
        # A thread-local object has a dict with a dict for each thread.
        locals_ = self.objects(self.of_kind(Kind.THREAD_LOCAL))
        dicts = self._plain_dicts(read_rows(self._memory, locals_ + _LOCAL_DICTS, 2).ravel())
        self._namespaces.append(self._python.containers.entries(self.objects(dicts)).values)
        while self._namespaces:
            self.blocks.types[self._plain_dicts(self._namespaces.pop())] = NAMESPACE

    def _plain_dicts(self, pointers: I64) -> I64:
        found = self.blocks.find(pointers)
        found = found[found != MISSING]
        plain = (self._column("kind") == Kind.DICT) & (self._column("free_listed") > 0)
        return np.extract(plain[self.blocks.types[found]], found)
