"""Finds what points to what, by taking every aligned word that could be a pointer for one."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I32, I64
from ebpfprof.common.snapshots import MAPPINGS
from ebpfprof.worker.snapshot.heap import Rank, Roots
from ebpfprof.worker.snapshot.live import Live
from ebpfprof.worker.snapshot.memory import Memory
from ebpfprof.worker.snapshot.objects import NOWHERE, Objects, union
from ebpfprof.worker.snapshot.spans import Spans
from ebpfprof.worker.snapshot.target import Module, Target
from ebpfprof.worker.symbolize.demangle import function_name

STACKS = "the threads' stacks"
_NEAR = 1 << 14
"""A gap that is cheaper to search than to skip."""
_MOST_DANGLING = 1 << 12


class Graph(NamedTuple):
    firsts: I32
    targets: I32
    """Object `n` points to `targets[firsts[n]:firsts[n + 1]]`."""


def search_roots(target: Target, objects: Objects) -> list[Roots]:
    """The pointers in all private memory that is no heap's."""
    heaps, memory = objects.heaps, target.memory
    rest = memory.residency.anonymous - union([*objects.spans, *(heap.hidden for heap in heaps)])
    fixed = union([s for s, heap in zip(objects.spans, heaps, strict=True) if not heap.moves])
    on_stacks = union(
        [s for s, h in zip(objects.spans, heaps, strict=True) if not h.stacks_searched]
    )
    variables = [(module, rest & module.spans) for module in target.modules]
    others = rest - union([target.stacks, *(module.spans for module in target.modules)])
    roots = [each for module, own in variables for each in _variables(target, module, own, fixed)]
    for rank, name, spans, into in (
        (Rank.STACK, STACKS, rest & target.stacks_in_use, on_stacks),
        (Rank.MAPPING, MAPPINGS, others, fixed),
    ):
        found = [np.unique(values) for _, values in find_pointers(memory, spans, into)]
        values = np.concatenate([np.zeros(0, np.int64), *found])
        roots.append(Roots(rank, [name].__getitem__, np.zeros(len(values), np.int64), values))
    return roots


def _variables(target: Target, module: Module, spans: Spans, into: Spans) -> Iterator[Roots]:
    """A variable that keeps changing holds only what the others do not.

    It may be a stale pointer to a freed block, whose address the head of a list has taken.
    """
    memory, nothing = target.memory, np.zeros(0, np.int64)
    found = [(nothing, nothing), *find_pointers(memory, spans, into)]
    slots, values = map(np.concatenate, zip(*found, strict=True))
    if not len(slots):
        return
    before, held, changing = target.kept.get(("variables", module.bias), (nothing,) * 3)
    changing = np.union1d(changing, before[memory.gather(before) != held])
    target.kept["variables", module.bias] = slots, values, changing
    names, numbers = module.variables_at(slots)
    for tier in (0, 1):
        own = np.isin(slots, changing) == tier
        yield Roots(
            Rank.NATIVE_GLOBAL,
            lambda n: variable_name(module, names[n]),
            numbers[own],
            values[own],
            tier,
        )


def variable_name(module: Module, symbol: str) -> str:
    return function_name(symbol) if symbol else f"variables of {module.name}"


def find_pointers(memory: Memory, spans: Spans, into: Spans) -> Iterator[tuple[I64, I64]]:
    """The addresses and the values of the words that point into a heap."""
    if not len(into):
        return
    low, width = into.starts[0], np.uint64(into.ends[-1] - into.starts[0])
    for address, words in memory.pieces(spans):
        near = np.flatnonzero((words - low).view(np.uint64) < width)
        near = near[into.holds(words[near])]
        yield address + 8 * near, words[near]


class GraphBuilder:
    def __init__(self, target: Target, objects: Objects) -> None:
        self._memory, self._objects = target.memory, objects
        fixed = (s for s, heap in zip(objects.spans, objects.heaps, strict=True) if not heap.moves)
        self._fixed = union(list(fixed))
        self._batches: list[tuple[I32, I32]] = []
        self._dangling: list[tuple[int, int]] = []
        """Objects, and their pointers to a heap's memory that was free when it was read."""
        self._live = Live(target, objects)

    def add_edges(self) -> None:
        objects = self._objects
        for heap in objects.heaps:
            for parents, children in heap.edges:
                self._add(objects.find(parents), objects.find(children))
        pairs = zip(objects.spans, objects.heaps, strict=True)
        searched = union([spans for spans, heap in pairs if heap.scanned is not None])
        searched = ((searched & self._memory.residency.anonymous) - self._leaves()).bridged(_NEAR)
        for slots, values in find_pointers(self._memory, searched, self._fixed):
            self._add_found(slots, values)
        self._memory.refresh()
        for parent, pointer in self._dangling:
            if beyond := self._live.follow(pointer):
                self._add(np.full(len(beyond), parent, np.int32), np.array(beyond, np.int32))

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
        return Graph(firsts[:-1], targets)

    def _leaves(self) -> Spans:
        """The large objects that hold no pointers need not be read."""
        objects = self._objects
        large = np.flatnonzero(objects.sizes >= 1 << 14)
        starts = objects.addresses[large]
        return Spans(starts + objects.scanned[large], starts + objects.sizes[large] - 64)

    def _add_found(self, slots: I64, values: I64) -> None:
        objects = self._objects
        if not (len(objects) and len(slots)):
            return
        # The slots are in order and close together, so only a few objects can hold them.
        first, end = objects.addresses.searchsorted(slots[[0, -1]], "right")
        sources = objects.addresses[first:end].searchsorted(slots, "right") + (first - 1)
        own = (sources >= 0) & (slots - objects.addresses[sources] < objects.scanned[sources])
        sources, values = sources[own], values[own]
        children = objects.find(values)
        self._add(sources.astype(np.int32), children)
        room = _MOST_DANGLING - len(self._dangling)
        dangling = np.flatnonzero(children == NOWHERE)
        dangling = dangling[self._live.may_be_new(values[dangling])][: min(room, 64)]
        self._dangling += zip(sources[dangling].tolist(), values[dangling].tolist(), strict=True)

    def _add(self, sources: I32, children: I32) -> None:
        known = (sources != NOWHERE) & (children != NOWHERE) & (sources != children)
        self._batches.append((sources[known], children[known]))
