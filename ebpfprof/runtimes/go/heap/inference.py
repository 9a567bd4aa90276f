"""Gives objects their forms. Few carry a type, so most get it from a pointer that leads to them."""

import numpy as np

from ebpfprof.common.arrays import I32, I64, Bools, runs
from ebpfprof.runtimes.go.heap.bitmaps import LARGEST_SMALL, Bitmaps
from ebpfprof.runtimes.go.heap.forms import CLOSURE, INTERFACE, NO_POINTER, UNTYPED, Forms
from ebpfprof.runtimes.go.heap.graph import Graph
from ebpfprof.runtimes.go.heap.program import Program
from ebpfprof.runtimes.go.heap.shapes import Shapes
from ebpfprof.runtimes.go.heap.spans import rounded
from ebpfprof.worker.snapshot.objects import NOWHERE, slices

_MOST_DEPTH = 48
_LIST_DEPTH = 6
"""From here on, linked lists are followed to their ends at once."""
_MOST_LISTS = 64
_MOST_DISTINCT = 1 << 13
_TINY = 16
"""Smaller objects without pointers share blocks of this size."""


class Inference:
    def __init__(self, program: Program, forms: Forms, graph: Graph, bitmaps: Bitmaps) -> None:
        self._program, self._forms, self._graph, self._bitmaps = program, forms, graph, bitmaps
        self.forms = np.zeros(len(graph.sizes), np.int16)
        """Of each object."""
        self._columns = np.zeros((0, 4), np.int64)
        table = graph.table
        self._described = np.flatnonzero(graph.headers | table.of_objects(table.large_types != 0))
        addresses = table.addresses[self._described]
        self._descriptors = table.large_types[table.span_at(addresses)]
        small = self._descriptors == 0
        self._descriptors[small] = program.memory.gather(addresses[small])

    def spread(self, objects: I32, claims: np.ndarray, to_start: Bools) -> None:
        """Gives the objects the forms that are claimed for them, and so on for all they hold."""
        level = self._accept(objects, claims, to_start)
        for depth in range(_MOST_DEPTH):
            level = level[self._graph.counts[level] > 0]
            if not len(level):
                return
            if depth >= _LIST_DEPTH:
                level = self._with_lists(level)
            level = np.concatenate([self._below(level[part]) for part in slices(len(level))])

    def from_headers(self) -> None:
        left = self.forms[self._described] == UNTYPED
        objects, forms = self._described[left].astype(np.int32), self._forms
        addresses, which = np.unique(self._descriptors[left], return_inverse=True)
        found = [self._program.descriptors.at(address) for address in addresses.tolist()]
        for form_of in (forms.value, forms.array):
            claims = np.array([form_of(each) for each in found], np.int16)[which]
            self.spread(objects, claims, np.ones(len(objects), np.bool_))

    def from_shapes(self, shapes: Shapes) -> None:
        graph = self._graph
        left = np.flatnonzero(
            (self.forms == UNTYPED) & graph.scanned & (graph.sizes <= LARGEST_SMALL)
        )
        claims = np.zeros(len(left), np.int16)
        for part in slices(len(left)):
            sizes, masks = self.shapes_of(left[part])
            keys = masks * np.uint64(0x9E3779B97F4A7C15) + sizes.astype(np.uint64)
            _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
            pairs = zip(sizes[firsts].tolist(), masks[firsts].tolist(), strict=True)
            claims[part] = np.array([self._forms.value(shapes.only(*p)) for p in pairs])[which]
        self.spread(left.astype(np.int32), claims, np.ones(len(left), np.bool_))

    def shapes_of(self, objects: np.ndarray) -> tuple[I64, np.ndarray]:
        sizes = self._graph.sizes[objects].astype(np.int64)
        return sizes, self._bitmaps.masks(self._graph.table.addresses[objects], sizes)

    def _below(self, level: I32) -> I32:
        graph, found = self._graph, [np.zeros(0, np.int32)]
        for sources, edges in graph.edges_of(level):
            claims = self._claims(sources, edges)
            # A pointer where the form has none shows that the form is wrong.
            wrong = sources[claims == NO_POINTER]
            self.forms[wrong[~np.isin(wrong, self._described)]] = UNTYPED
            claims[self.forms[sources] == UNTYPED] = UNTYPED
            if len(boxed := np.flatnonzero(claims == INTERFACE)):
                tags, which = np.unique(graph.tags(edges[boxed]), return_inverse=True)
                known = [self._forms.in_interface(tag) for tag in tags.tolist()]
                claims[boxed] = np.array(known)[which]
            found.append(self._accept(graph.targets[edges], claims, graph.to_start[edges]))
        return np.concatenate(found)

    def _claims(self, sources: I32, edges: I64) -> np.ndarray:
        numbers = self.forms[sources]
        present = np.flatnonzero(np.bincount(numbers))
        forms = [self._forms.all[number] for number in present.tolist()]
        lengths = np.array([len(form.claims) for form in forms])
        firsts, lasts, periods = np.zeros((3, present[-1] + 1), np.int64)
        firsts[present], lasts[present] = lengths.cumsum() - lengths, lengths - 1
        periods[present] = [
            max(form.type.size // 8, 1) if form.repeats else 1 << 40 for form in forms
        ]
        words = np.minimum(self._graph.words[edges] % periods[numbers], lasts[numbers])
        claims: np.ndarray = np.concatenate([form.claims for form in forms])[
            firsts[numbers] + words
        ]
        return claims

    def _accept(self, objects: I32, claims: np.ndarray, to_start: Bools) -> I32:
        """Returns the objects that have got a form, which must fit their size and header."""
        graph = self._graph
        new = np.flatnonzero((objects != NOWHERE) & (claims != UNTYPED))
        new = new[self.forms[objects[new]] == UNTYPED]
        objects, claims, to_start = objects[new], claims[new], to_start[new]
        if len(closures := np.flatnonzero(claims == CLOSURE)):
            claims[closures] = self._closures(objects[closures])
        claims = np.maximum(claims, UNTYPED)
        if len(either := np.flatnonzero(self._table()[claims, 3])):
            some = objects[either]
            other = either[(graph.counts[some] == 0) | (graph.words[graph.firsts[some]] != 0)]
            claims[other] = self._table()[claims[other], 3]
        needed, exact, descriptors, _ = self._table()[claims].T
        sizes = graph.sizes[objects]
        fits = (claims != UNTYPED) & (needed <= sizes)
        single = np.flatnonzero(exact)
        asked = needed[single] + 8 * graph.headers[objects[single]]
        asked[~graph.scanned[objects[single]] & (asked < _TINY)] = _TINY
        roomy = (rounded(asked) == sizes[single]) | (needed[single] == sizes[single])
        fits[single] &= (roomy | (exact[single] < 0)) & to_start[single]
        if len(self._described):
            large = np.flatnonzero(fits & (sizes > LARGEST_SMALL) & (descriptors != 0))
            places = self._described.searchsorted(objects[large]) % len(self._described)
            other = (self._described[places] == objects[large]) & (
                self._descriptors[places] != descriptors[large]
            )
            fits[large[other]] = False
        # Of the claims for one object the last stays, and that of a single value is the surest.
        order = np.append(np.flatnonzero(fits & (exact == 0)), np.flatnonzero(fits & (exact != 0)))
        self.forms[objects[order]] = claims[order]
        found = np.sort(objects[order])
        accepted: I32 = found[np.diff(found, prepend=NOWHERE) != 0]
        return accepted

    def _table(self) -> I64:
        """For each form: its size, whether it has just that, its descriptor, and its other form."""
        if new := self._forms.all[len(self._columns) :]:
            channel = self._program.structures.get("runtime.hchan")
            # A channel's buffer is a part of it, unless the elements hold pointers.
            rows = [
                (
                    f.type.size,
                    -1 if f.type is channel else not f.repeats,
                    f.type.descriptor,
                    f.otherwise,
                )
                for f in new
            ]
            self._columns = np.vstack([self._columns, rows])
        return self._columns

    def _closures(self, objects: I32) -> np.ndarray:
        addresses = self._graph.table.addresses[objects] + 8 * self._graph.headers[objects]
        entries, which = np.unique(self._program.memory.gather(addresses), return_inverse=True)
        claims = np.zeros(len(entries), np.int16)
        known = [self._forms.closure(entry) for entry in entries[:_MOST_DISTINCT].tolist()]
        claims[: len(known)] = known
        return claims[which]

    def _with_lists(self, level: I32) -> I32:
        """Adds the objects that follow, where a few of one form point to more of their kind."""
        level, found = level[self.forms[level].argsort(kind="stable")], [level]
        graph, forms = self._graph, self.forms.data
        firsts, counts, words, targets, sizes = (
            each.data
            for each in (graph.firsts, graph.counts, graph.words, graph.targets, graph.sizes)
        )
        for same in runs(self.forms[level].astype(np.int64)):
            form = self._forms.all[number := forms[level[same.start]]]
            links = {word for word, slot in form.slots.items() if slot.claim == number}
            if not links or form.repeats or same.stop - same.start > _MOST_LISTS:
                continue
            queue = level[same].tolist()
            size, done = sizes[queue[0]], 0
            while 0 < len(queue) - done <= 2 * _MOST_LISTS:
                first = firsts[source := queue[done]]
                for edge in range(first, first + counts[source]):
                    if words[edge] in links and not forms[n := targets[edge]] and sizes[n] == size:
                        forms[n] = number
                        queue.append(n)
                done += 1
            found.append(np.array(queue[same.stop - same.start :], np.int32))
        return np.concatenate(found)
