"""Gives objects their forms. Few carry a type, so most get it from a pointer that leads to them."""

import numpy as np

from ebpfprof.common.arrays import I32, I64, U64, Bools
from ebpfprof.runtimes.go.heap.bitmaps import LARGEST_SMALL, Bitmaps
from ebpfprof.runtimes.go.heap.forms import CLOSURE, INTERFACE, NO_POINTER, UNTYPED, Forms
from ebpfprof.runtimes.go.heap.graph import Graph
from ebpfprof.runtimes.go.heap.program import Program
from ebpfprof.runtimes.go.heap.shapes import Shapes
from ebpfprof.runtimes.go.heap.spans import rounded
from ebpfprof.worker.snapshot.objects import NOWHERE, slices

_MOST_DEPTH = 48
_MOST_LISTS = 64
_MOST_HEADS = 4
_MOST_CLOSURES = 1 << 13
_TINY = 16
"""Smaller objects without pointers share blocks of this size."""
_SCATTER = np.uint64(0x9E3779B97F4A7C15)


class Inference:
    def __init__(self, program: Program, forms: Forms, graph: Graph, bitmaps: Bitmaps) -> None:
        self._program, self._forms, self._graph, self._bitmaps = program, forms, graph, bitmaps
        self.forms = np.zeros(len(graph.sizes), np.int16)
        """Of each object."""
        self.listed = np.zeros(len(graph.sizes), np.bool_)
        """The objects that a root reaches through a linked list."""
        self._from_roots = True
        table = graph.table
        self._described = graph.headers | table.of_objects(table.large_types != 0)
        self._with_descriptors = np.flatnonzero(self._described)
        addresses = table.addresses[self._described]
        self._descriptors = table.large_types[table.span_at(addresses)]
        small = graph.headers[self._described]
        self._descriptors[small] = program.memory.gather(addresses[small])

    def spread(self, objects: I32, claims: np.ndarray, to_start: Bools | None = None) -> None:
        """Gives the objects the forms that are claimed for them, and so on for all they hold."""
        level = self._accept(objects, claims, objects >= 0 if to_start is None else to_start)
        for _ in range(_MOST_DEPTH):
            level = level[self._graph.counts[level] > 0]
            if not len(level):
                return
            level = self._with_lists(level)
            level = np.concatenate([self._below(level[part]) for part in slices(len(level))])

    def from_themselves(self, objects: I32, shapes: Shapes) -> None:
        """Spreads from those of the objects whose headers or shapes tell their types."""
        objects = objects[(objects != NOWHERE) & (self.forms[objects] == UNTYPED)]
        described = objects[self._described[objects]]
        addresses, which = np.unique(self._descriptors_of(described), return_inverse=True)
        types = [self._program.descriptors.at(address) for address in addresses.tolist()]
        self.spread(described, np.array(list(map(self._forms.value, types)), np.int16)[which])
        for part in slices(len(objects)):
            small = objects[part][self.lack_shapes(objects[part])]
            sizes, masks = self.shapes_of(small)
            keys = masks * _SCATTER + sizes.astype(np.uint64)
            _, firsts, shape = np.unique(keys, return_index=True, return_inverse=True)
            found = map(shapes.only, sizes[firsts].tolist(), masks[firsts].tolist())
            self.spread(small, np.array(list(map(self._forms.value, found)), np.int16)[shape])
        self.spread(described, np.array(list(map(self._forms.array, types)), np.int16)[which])

    def from_the_rest(self, shapes: Shapes) -> None:
        """Starts from all objects that are left, some of which are garbage."""
        self._from_roots = False
        for wanted in (self._described, self._graph.scanned):
            left = np.flatnonzero((self.forms == UNTYPED) & wanted)
            self.from_themselves(left.astype(np.int32), shapes)

    def lack_shapes(self, objects: I32) -> Bools:
        """Those that have no form, and are small enough for their shapes to tell one."""
        small = self._graph.scanned[objects] & (self._graph.sizes[objects] <= LARGEST_SMALL)
        flags: Bools = small & (objects != NOWHERE) & (self.forms[objects] == UNTYPED)
        return flags

    def shapes_of(self, objects: I32) -> tuple[I64, U64]:
        sizes = self._graph.sizes[objects].astype(np.int64)
        return sizes, self._bitmaps.masks(self._graph.table.addresses[objects], sizes)

    def _descriptors_of(self, objects: I32) -> I64:
        found: I64 = self._descriptors[self._with_descriptors.searchsorted(objects)]
        return found

    def _below(self, level: I32) -> I32:
        graph, found = self._graph, [np.zeros(0, np.int32)]
        for sources, edges in graph.edges_of(level):
            claims = self._forms.claims_at(self.forms[sources], graph.words[edges])
            if len(wrong := np.flatnonzero(claims == NO_POINTER)):
                # Either a bitmap shows that the form is wrong, or a header that this is no pointer.
                described = self._described[sources[wrong]]
                graph.targets[edges[wrong[described]]] = sources[wrong[described]]
                self.forms[sources[wrong[~described]]] = UNTYPED
                claims[self.forms[sources] == UNTYPED] = UNTYPED
            if len(boxed := np.flatnonzero(claims == INTERFACE)):
                tags, which = np.unique(graph.tags(edges[boxed]), return_inverse=True)
                known = [self._forms.in_interface(tag) for tag in tags.tolist()]
                claims[boxed] = np.array(known)[which]
            found.append(self._accept(graph.targets[edges], claims, graph.to_start[edges]))
        return np.concatenate(found)

    def _accept(self, objects: I32, claims: np.ndarray, to_start: Bools) -> I32:
        """Returns the objects that have got a form."""
        graph = self._graph
        new = (objects != NOWHERE) & (claims != UNTYPED) & (self.forms[objects] == UNTYPED)
        objects, claims, to_start = objects[new], claims[new], to_start[new]
        if len(closures := np.flatnonzero(claims == CLOSURE)):
            claims[closures] = self._closures(objects[closures])
        claims, columns = np.maximum(claims, UNTYPED), self._forms.columns
        if len(either := np.flatnonzero(columns["otherwise"][claims])):
            some = objects[either]
            other = either[(graph.counts[some] == 0) | (graph.words[graph.firsts[some]] != 0)]
            claims[other] = columns["otherwise"][claims[other]]
        repeats = columns["repeats"][claims]
        fits = self._fit(objects, claims) & (to_start | repeats)
        # Of the claims for one object the last stays, and that of a single value is the surest.
        order = np.append(np.flatnonzero(fits & repeats), np.flatnonzero(fits & ~repeats))
        self.forms[objects[order]] = claims[order]
        found = np.sort(objects[order])
        accepted: I32 = found[np.diff(found, prepend=NOWHERE) != 0]
        return accepted

    def _fit(self, objects: I32, claims: np.ndarray) -> Bools:
        """Whether the objects have the sizes, and any headers, that these forms would give them."""
        graph, columns = self._graph, self._forms.columns
        sizes, needed = graph.sizes[objects], columns["size"]
        fits: Bools = (claims != UNTYPED) & (needed[claims] <= sizes)
        exact = rounded(needed)[claims]
        headers = graph.headers[objects]
        exact[headers] = rounded(needed + 8)[claims[headers]]
        tiny = (sizes == _TINY) & ~graph.scanned[objects]
        fits &= (exact == sizes) | tiny | columns["stretches"][claims]
        if len(described := np.flatnonzero(self._described[objects])):
            wanted = columns["descriptor"][claims[described]]
            fits[described] &= (wanted == 0) | (wanted == self._descriptors_of(objects[described]))
        return fits

    def _closures(self, objects: I32) -> np.ndarray:
        addresses = self._graph.table.addresses[objects] + 8 * self._graph.headers[objects]
        entries, which = np.unique(self._program.memory.gather(addresses), return_inverse=True)
        claims = np.zeros(len(entries), np.int16)
        known = [self._forms.closure(entry) for entry in entries[:_MOST_CLOSURES].tolist()]
        claims[: len(known)] = known
        return claims[which]

    def _with_lists(self, level: I32) -> I32:
        """Adds the objects that follow, where a few of one form point to more of their kind."""
        numbers, found = self.forms[level], [level]
        counts = np.bincount(numbers)
        for number in np.flatnonzero((counts > 0) & (counts <= _MOST_LISTS)).tolist():
            if links := self._forms.links_to_itself(number):
                found.append(self._follow(level[numbers == number].tolist(), number, links))
                self.listed[found[-1]] = self._from_roots and counts[number] <= _MOST_HEADS
        return np.concatenate(found)

    def _follow(self, queue: list[int], number: int, links: set[int]) -> I32:
        """For a list, a Python loop is faster than numpy. A tree soon gets too wide for it."""
        graph, forms = self._graph, self.forms.data
        firsts, counts, words = graph.firsts.data, graph.counts.data, graph.words.data
        targets, sizes = graph.targets.data, graph.sizes.data
        heads, size, done = len(queue), sizes[queue[0]], 0
        while 0 < len(queue) - done <= 2 * _MOST_LISTS:
            first = firsts[source := queue[done]]
            for edge in range(first, first + counts[source]):
                if words[edge] in links and not forms[n := targets[edge]] and sizes[n] == size:
                    forms[n] = number
                    queue.append(n)
            done += 1
        return np.array(queue[heads:], np.int32)
