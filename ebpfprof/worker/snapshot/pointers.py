"""Finds what points to what, by taking every aligned word that could be a pointer for one."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I32, I64, Bools
from ebpfprof.common.snapshots import MAPPINGS
from ebpfprof.worker.snapshot.heap import Heap, Rank, Roots
from ebpfprof.worker.snapshot.live import Live
from ebpfprof.worker.snapshot.memory import Memory
from ebpfprof.worker.snapshot.objects import NOWHERE, Objects, union
from ebpfprof.worker.snapshot.readers import attempt
from ebpfprof.worker.snapshot.spans import Spans
from ebpfprof.worker.snapshot.target import Target

STACKS = "the threads' stacks"
_NEAR = 1 << 14
"""A gap that is cheaper to search than to skip."""
_MOST_DANGLING = 1 << 12
_MOST_WATCHED, _WATCHED_BYTES = 256, 512


class Graph(NamedTuple):
    firsts: I32
    targets: I32
    """Object `n` points to `targets[firsts[n]:firsts[n + 1]]`."""
    weak: Bools | None = None
    """By edge: whether it is of a kind that stale words often seem to be."""


def fixed_spans(objects: Objects) -> Spans:
    """Of the heaps whose objects stay in place."""
    return union(
        [s for s, heap in zip(objects.spans, objects.heaps, strict=True) if not heap.moves]
    )


def root_spans(target: Target, objects: Objects) -> Spans:
    """All private memory that is no heap's."""
    taken = union([*objects.spans, *(heap.hidden for heap in objects.heaps)])
    return target.memory.residency.anonymous - taken


def searched_spans(target: Target, objects: Objects) -> Spans:
    """Where objects are searched for pointers. Large ones that hold none need not be read."""
    pairs = zip(objects.spans, objects.heaps, strict=True)
    searched = union([spans for spans, heap in pairs if heap.scanned is not None])
    large = np.flatnonzero(objects.sizes >= 1 << 14)
    starts = objects.addresses[large]
    leaves = Spans(starts + objects.scanned[large], starts + objects.sizes[large] - 64)
    return ((searched & target.memory.residency.anonymous) - leaves).bridged(_NEAR)


def unnamed_roots(target: Target, objects: Objects, rest: Spans) -> Iterator[Roots]:
    """The pointers in the stacks and in unknown mappings."""
    pairs = zip(objects.spans, objects.heaps, strict=True)
    on_stacks = union([spans for spans, heap in pairs if not heap.stacks_searched])
    others = rest - union([target.stacks, *(module.spans for module in target.modules)])
    for rank, name, spans, into in (
        (Rank.STACK, STACKS, rest & target.stacks_in_use, on_stacks),
        (Rank.MAPPING, MAPPINGS, others, fixed_spans(objects)),
    ):
        found = [np.unique(values) for _, values in find_pointers(target.memory, spans, into)]
        values = np.concatenate([np.zeros(0, np.int64), *found])
        yield Roots(rank, [name].__getitem__, np.zeros(len(values), np.int64), values)


def all_pointers(memory: Memory, spans: Spans, into: Spans) -> tuple[I64, I64]:
    found = [(np.zeros(0, np.int64),) * 2, *find_pointers(memory, spans, into)]
    slots, values = map(np.concatenate, zip(*found, strict=True))
    return slots, values


def find_pointers(memory: Memory, spans: Spans, into: Spans) -> Iterator[tuple[I64, I64]]:
    """The addresses and the values of the words that point into a heap."""
    if not len(into):
        return
    low, width = into.starts[0], np.uint64(into.ends[-1] - into.starts[0])
    for address, words in memory.pieces(spans):
        near = np.flatnonzero((words - low).view(np.uint64) < width)
        near = near[into.holds(words[near])] if len(into) > 1 else near
        yield address + 8 * near, words[near]


class GraphBuilder:
    def __init__(self, target: Target, objects: Objects) -> None:
        self._target, self._objects = target, objects
        self._native = objects.by_type([not heap.managed for heap in objects.heaps])
        self._batches: list[tuple[I32, I32]] = []
        """Sources and targets. That of a weak edge is inverted."""
        self._dangling = [np.zeros((2, 0), np.int64)]
        """Slots, and their pointers to a heap's memory that was free when it was read."""
        self._room = _MOST_DANGLING
        self._live = Live(target, objects)
        self.fresh: Bools = np.zeros(len(objects), np.bool_)
        """The nodes that were reached from the `heads` after the search."""
        self.heads: I64 = np.zeros(0, np.int64)
        """The addresses of words in objects that keep changing, and lead to long lists."""
        self.complete = True

    def add_edges(self, watched: I64) -> None:
        """Any word that changes in the `watched` blocks may be the head of a list."""
        target, objects = self._target, self._objects
        watched = watched[objects.find(watched) != NOWHERE][:_MOST_WATCHED]
        slots = (watched[:, None] + np.arange(0, _WATCHED_BYTES, 8)).ravel()
        slots = slots[objects.around(slots) == objects.find(watched).repeat(_WATCHED_BYTES // 8)]
        values = target.memory.gather(slots)
        pointing = fixed_spans(objects).holds(values) & self._live.may_be_new(values)
        watched_words = np.array([slots[pointing], values[pointing]])
        for heap in objects.heaps:
            what = f"Some references in the heap of {heap.name} were not read"
            self.complete &= bool(attempt(target, what, self._add_given, heap))
        searched, fixed = searched_spans(target, objects), fixed_spans(objects)
        for slots, values in find_pointers(target.memory, searched, fixed):
            self._add_found(slots, values)
        target.memory.refresh()
        self._add_fresh(watched_words)

    def finish(self) -> Graph:
        """Sorts the edges by their sources, a batch at a time."""
        firsts = np.zeros(len(self._objects) + 2, np.int32)
        for sources, _ in self._batches:
            np.add.at(firsts[2:], sources, np.int32(1))
        firsts.cumsum(out=firsts)
        targets, free = np.zeros(firsts[-1], np.int32), firsts[1:]
        while self._batches:
            sources, children = self._batches.pop()
            order = sources.argsort(kind="stable")
            sources = sources[order]
            starts = np.flatnonzero(np.diff(sources, prepend=NOWHERE))
            counts = np.diff(starts, append=len(sources))
            places = (free[sources[starts]] - starts).repeat(counts) + np.arange(len(sources))
            targets[places] = children[order]
            free[sources[starts]] += counts.astype(np.int32)
        if not (weak := targets < 0).any():
            return Graph(firsts[:-1], targets)
        return Graph(firsts[:-1], np.invert(targets, out=targets, where=weak), weak)

    def _add_given(self, heap: Heap) -> bool:
        for parents, children in heap.edges:
            self._add(self._objects.find(parents), self._objects.find(children))
        return True

    def _add_found(self, slots: I64, values: I64) -> None:
        objects = self._objects
        own = (sources := objects.around(slots)) != NOWHERE
        if not own.any():
            return
        slots, sources, values = slots[own], sources[own], values[own]
        children = objects.find(values)
        if self._room and len(dangling := np.flatnonzero(children == NOWHERE)):
            dangling = dangling[self._live.may_be_new(values[dangling])][: min(self._room, 64)]
            self._dangling.append(np.array([slots[dangling], values[dangling]]))
            self._room -= len(dangling)
        known = (children != NOWHERE) & (sources != children)
        sources, children, values = sources[known], children[known], values[known]
        # An old pointer whose low bytes have been overwritten leads into the middle of some block.
        inner = np.flatnonzero(values - objects.addresses[children] >= 8)
        types = objects.types[children[inner]]
        weak = inner[self._native[types] & (types != objects.types[sources[inner]])]
        children[weak] = ~children[weak]
        self._batches.append((sources, children))

    def _add_fresh(self, watched_words: np.ndarray) -> None:
        """Follows the pointers to blocks that are newer than the list of objects."""
        objects, kept = self._objects, self._target.kept
        slots, values = np.hstack([watched_words, *self._dangling])
        moved = slots[self._target.memory.gather(slots) != values]
        heads = np.append(kept.get(GraphBuilder, slots[:0]), moved)
        heads = heads[np.sort(np.unique(heads, return_index=True)[1])]
        heads = heads[objects.around(heads) != NOWHERE]
        lasting = []
        for place, nodes in self._live.lists(heads):
            if self._live.is_unchanged(parent := int(objects.around(heads)[place])):
                lasting.append(place)
                self.fresh[children := objects.find(nodes)] = True
                self._add(np.full(len(children), parent, np.int32), children)
        kept[GraphBuilder] = self.heads = heads[lasting]
        slots, values = np.hstack(self._dangling)
        for parent, value in zip(objects.around(slots).tolist(), values.tolist(), strict=True):
            if beyond := self._live.follow(value):
                self._add(np.full(len(beyond), parent, np.int32), np.array(beyond, np.int32))

    def _add(self, sources: I32, children: I32) -> None:
        known = (sources != NOWHERE) & (children != NOWHERE) & (sources != children)
        self._batches.append((sources[known], children[known]))
