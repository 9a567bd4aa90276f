"""The objects of one isolate, and which holds which."""

from collections.abc import Iterator

import numpy as np

from ebpfprof.common.arrays import I32, I64, U16, Bools, batches, ranges
from ebpfprof.runtimes.node.heap.capture import Capture
from ebpfprof.runtimes.node.heap.layout import TAG, Layout
from ebpfprof.runtimes.node.heap.pages import PAGE_BYTES
from ebpfprof.runtimes.node.heap.walk import Contents
from ebpfprof.worker.snapshot.forest import Forest
from ebpfprof.worker.snapshot.objects import NOWHERE, slices
from ebpfprof.worker.snapshot.pointers import Graph
from ebpfprof.worker.snapshot.spans import Spans

_MOST_REREADS = 4
_FIRST_ENTRY = 5
"""The slot of a hash table's first key, if the table has no prefix."""


class ObjectGraph:
    """An object is its index. Wherever one is asked for, `NOWHERE` may be given."""

    def __init__(self, capture: Capture, layout: Layout) -> None:
        self.layout, self.map_table = layout, capture.maps
        self.addresses: I64
        """Tagged."""
        contents, found = self._resolve(capture)
        self.sizes = np.concatenate([each.sizes for each in contents])
        self.maps = np.concatenate([each.maps for each in contents])
        self.kinds: U16 = np.append(self.map_table.fields["kind"][self.maps], np.uint16(0xFFFF))
        """The instance type of each, and one of no object at the end."""
        self.firsts: I32 = np.zeros(len(self) + 2, np.int32)
        np.concatenate([each.counts for each in contents], out=self.firsts[1:-1])
        self.firsts.cumsum(out=self.firsts)
        self.children: I32 = np.concatenate(found)
        self.slots: U16 = np.concatenate([each.slots for each in contents])
        """For each edge, as `children`."""
        self.young = Spans.of((p.start, p.end) for p in capture.pages if p.young)
        self._mend_trimmed_arrays(contents)
        self._values_of_keys = self._take_out_ephemerons()
        capture.contents.clear()

    def __len__(self) -> int:
        return len(self.addresses)

    def find(self, pointers: I64) -> I32:
        places = self.addresses.searchsorted(pointers).astype(np.int32)
        places[self.addresses.take(places, mode="clip") != pointers] = NOWHERE
        return places

    def of_kind(self, name: str) -> I64:
        return np.flatnonzero(self.kinds == self.layout.type(name))

    def only(self, objects: np.ndarray, kind: str) -> np.ndarray:
        """Puts `NOWHERE` in the place of objects of other types."""
        return np.where(self.kinds[objects] == self.layout.type(kind), objects, NOWHERE)

    def edges_of(self, objects: np.ndarray) -> tuple[I64, I64]:
        """The edges of the objects, and for each the place of its object among them."""
        starts = self.firsts[objects].astype(np.int64)
        counts = np.where(objects == NOWHERE, 0, self.firsts[objects + 1] - starts)
        return ranges(starts, counts), np.arange(len(objects)).repeat(counts)

    def field(self, objects: np.ndarray, slot: int) -> I32:
        """What each held in the slot when it was read."""
        found = np.full(len(objects), NOWHERE, np.int32)
        for part in slices(len(objects)):
            starts = self.firsts[objects[part]].astype(np.int64)
            counts = (self.firsts[objects[part] + 1] - starts).clip(0, slot + 1)
            edges, places = ranges(starts, counts), np.arange(len(starts)).repeat(counts)
            own = self.slots[edges] == slot
            found[part][places[own]] = self.children[edges[own]]
        return found

    def child(self, parent: int, slot: int) -> int:
        return int(self.field(np.array([parent]), slot)[0])

    def reached_from(self, roots: np.ndarray) -> Bools:
        """It also has a false value at the end, for `NOWHERE`."""
        forest = Forest(Graph(self.firsts, self.children))
        forest.parents[NOWHERE] = ~0  # It counts as reached, and so is not followed.
        keys, values = self._values_of_keys
        for _ in range(_MOST_REREADS):
            forest.grow(np.zeros(len(roots), np.int64), roots.astype(np.int32))
            reached = ~forest.unreached
            reached[NOWHERE] = False
            if not len(roots := values[reached[keys] & ~reached[values]]):
                break
        return reached

    def edges(self, parents: Bools, children: Bools) -> Iterator[tuple[I64, I64]]:
        """The addresses of the ends of the edges from some objects to some others."""
        counts = np.diff(self.firsts[:-1])
        for part in batches(counts, 1 << 16):
            sources = np.arange(part.start, part.stop).repeat(counts[part])
            targets = self.children[self.firsts[part.start] : self.firsts[part.stop]]
            own = parents[sources] & children[targets]
            yield self.addresses[sources[own]], self.addresses[targets[own]]
        keys, values = self._values_of_keys
        own = parents[keys] & children[values]
        yield self.addresses[keys[own]], self.addresses[values[own]]

    def _resolve(self, capture: Capture) -> tuple[list[Contents], list[I32]]:
        """Returns each page's contents, and the objects that its pointers lead to."""
        contents = self._list(capture)
        found = [self.find(each.pointers) for each in contents]
        news = (each.pointers[own == NOWHERE] for each, own in zip(contents, found, strict=True))
        pointers, before = np.concatenate(list(news)), self.addresses
        known = {each.page.address: own for each, own in zip(contents, found, strict=True)}
        for _ in range(_MOST_REREADS):
            if not (gained := capture.read_again(pointers)):
                break
            contents = self._list(capture)
            known = {address: own for address, own in known.items() if address not in gained}
            pointers = np.concatenate([capture.contents[address].pointers for address in gained])
            pointers = pointers[self.find(pointers) == NOWHERE]
        if self.addresses is before:
            return contents, found
        found, renumbered = [], np.append(self.find(before), np.int32(NOWHERE))
        for each in contents:
            own = renumbered[known.pop(each.page.address, np.full(len(each.pointers), NOWHERE))]
            own[own == NOWHERE] = self.find(each.pointers[own == NOWHERE])
            found.append(own)
        return contents, found

    def _list(self, capture: Capture) -> list[Contents]:
        contents = [capture.contents[address] for address in sorted(capture.contents)]
        self.addresses = np.zeros(sum(len(each.offsets) for each in contents), np.int64)
        done = 0
        for each in contents:
            own = self.addresses[done : (done := done + len(each.offsets))]
            np.add(each.offsets, np.int64(each.page.address + TAG), out=own)
        return contents

    def _mend_trimmed_arrays(self, contents: list[Contents]) -> None:
        """`shift` moves the start of an array's elements, also between two reads."""
        edges = np.flatnonzero(self.children == NOWHERE)
        edges = edges[self.slots[edges] == self.layout.slot("JSObject.elements")]
        parents = self.firsts.searchsorted(edges, "right") - 1
        edges = edges[self.kinds[parents] == self.layout.type("JS_ARRAY")]
        firsts = np.cumsum([0, *(len(each.pointers) for each in contents)])
        pages = firsts.searchsorted(edges, "right") - 1
        values = [
            contents[page].pointers[edge - firsts[page]]
            for page, edge in zip(pages.tolist(), edges.tolist(), strict=True)
        ]
        pointers = np.array(values, np.int64)
        before = (self.addresses.searchsorted(pointers) - 1).clip(0, len(self) - 2)
        nearest = before + (pointers >= self.addresses[before] + self.sizes[before])
        same_page = (self.addresses[nearest] ^ pointers) < PAGE_BYTES
        self.children[edges] = self.only(np.where(same_page, nearest, NOWHERE), "FIXED_ARRAY")

    def _take_out_ephemerons(self) -> tuple[I32, I32]:
        """In a WeakMap it is the key that holds the value. Returns those pairs."""
        edges, tables = self.edges_of(self.of_kind("EPHEMERON_HASH_TABLE"))
        slots = self.slots[edges].astype(np.int64)
        edges, tables, slots = (each[slots >= _FIRST_ENTRY] for each in (edges, tables, slots))
        is_key = (slots[:-1] - _FIRST_ENTRY) % 2 == 0
        pairs = np.flatnonzero(is_key & (np.diff(slots) == 1) & (np.diff(tables) == 0))
        keys, values = self.children[edges[pairs]], self.children[edges[pairs + 1]]
        self.children[edges] = NOWHERE
        return keys[values != NOWHERE], values[values != NOWHERE]
