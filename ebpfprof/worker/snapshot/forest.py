"""Gives each object to one root, by a breadth-first search."""

from collections.abc import Iterator

import numpy as np

from ebpfprof.common.arrays import I32, I64, Bools, batches, ranges
from ebpfprof.worker.snapshot.objects import slices
from ebpfprof.worker.snapshot.pointers import Graph

_UNREACHED = np.iinfo(np.int32).min
_KEPT_DEPTH = 32
_FEW = 24
"""For fewer objects at one depth, as in a linked list, a Python loop is faster than numpy."""


class Forest:
    """Objects below the depth that is kept count as children of their ancestor at that depth."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.parents: I32 = np.full(len(graph.firsts) - 1, _UNREACHED, np.int32)
        """An object, or `~number` for the root with that number."""
        self.levels: list[I32] = []
        """The objects that were reached. An object's parent is in an earlier level."""
        self.closed: Bools = np.zeros(len(self.parents), np.bool_)
        """The objects whose pointers are not followed."""
        self._deep: list[I32] = []
        self._weak = graph.weak
        self._put_off: list[tuple[I32, I32]] = []
        """The sources and the targets of the weak edges that were met."""

    @property
    def unreached(self) -> Bools:
        flags: Bools = self.parents == _UNREACHED
        return flags

    def grow(self, roots: I64 | I32, objects: I32) -> None:
        """Root `roots[i]` points to `objects[i]`. Of two that are equally near the first wins."""
        self._spread(self._adopt(~roots.astype(np.int32), objects))

    def open(self) -> I32:
        """Returns the closed objects that have been reached, for `resume`."""
        reached = np.flatnonzero(self.closed & ~self.unreached).astype(np.int32)
        self.closed[:] = False
        return reached

    def resume(self, objects: I32) -> None:
        if len(objects):
            self._spread(self._below(objects, keep_parents=True))

    def follow_weak(self) -> None:
        """Gives away what the roots so far reach only through weak edges."""
        if self._put_off:
            sources, children = map(np.concatenate, zip(*self._put_off, strict=True))
            self._put_off, self._weak = [], None
            self._spread(self._adopt(sources, children))
            self._weak = self._graph.weak

    def is_deep(self, objects: I64) -> Bools:
        """Whether each is below the depth that is kept."""
        flags = np.zeros(len(self.parents), np.bool_)
        for level in self._deep:
            flags[level] = True
        return flags[objects]

    def ancestors(self, index: int) -> list[int]:
        """From its parent up to `~number` of its root."""
        found = [int(self.parents[index])]
        while found[-1] >= 0:
            found.append(int(self.parents[found[-1]]))
        return found

    def has_below(self, top: int, objects: I32) -> bool:
        """Whether any of them is `top` or lies below it."""
        while len(objects) and top not in objects:
            objects = self.parents[objects]
            objects = objects[objects >= 0]
        return bool(len(objects))

    def move(self, index: int, root: int, totals: np.ndarray) -> None:
        """Gives an object and all below it to another root."""
        totals[self.ancestors(index)[:-1]] -= totals[index]
        self.parents[index] = ~root

    def _spread(self, level: I32) -> None:
        for _ in range(_KEPT_DEPTH):
            if not len(level):
                return
            self.levels.append(level)
            level = self._below(level, keep_parents=True)
            self.levels[-1].sort()  # Later passes then go through memory in order.
        deep = []
        while len(level):
            if len(level) < _FEW:
                passed, level = self._follow_few(level)
            else:
                passed, level = level, self._below(level, keep_parents=False)
            deep.append(passed)
        if deep:
            self.levels.append(np.concatenate(deep))
            self._deep.append(self.levels[-1])

    def finish(self) -> None:
        """Lets go of the graph, which is large."""
        del self._graph, self._weak

    def totals(self, sizes: np.ndarray) -> np.ndarray:
        """The size of each object with all that lies below it."""
        totals = sizes.astype(np.int64 if int(sizes.sum(dtype=np.int64)) >> 32 else np.uint32)
        for level, parents in self.by_level(reverse=True):
            below = parents >= 0
            np.add.at(totals, parents[below], totals[level[below]])
        return totals

    def by_level(self, reverse: bool = False) -> Iterator[tuple[I32, I32]]:
        """Batches of objects, and their parents."""
        for level in self.levels[:: -1 if reverse else 1]:
            for part in slices(len(level)):
                yield level[part], self.parents[level[part]]

    def _below(self, level: I32, keep_parents: bool) -> I32:
        firsts, targets, _ = self._graph
        found = [level[:0]]
        for part in slices(len(level)):
            sources = level[part]
            sources = sources[firsts[sources] < firsts[sources + 1]]
            starts = firsts[sources].astype(np.int64)
            counts = (firsts[sources + 1] - starts) * ~self.closed[sources]
            parents = sources if keep_parents else self.parents[sources]
            for some in batches(counts, 1 << 16):
                children = targets[edges := ranges(starts[some], counts[some])]
                above = parents[some].repeat(counts[some])
                if self._weak is not None and (weak := self._weak[edges]).any():
                    self._put_off.append((sources[some].repeat(counts[some])[weak], children[weak]))
                    above, children = above[~weak], children[~weak]
                found.append(self._adopt(above, children))
        return np.concatenate(found)

    def _adopt(self, parents: I32, children: I32) -> I32:
        new = self.parents[children] == _UNREACHED
        parents, children = parents[new], children[new]
        # Of several assignments to one element the last stays, so backwards the first parent wins.
        places = np.arange(len(children), dtype=np.int32)
        self.parents[children[::-1]] = places[::-1]
        first = self.parents[children] == places
        adopted: I32 = children[first]
        self.parents[adopted] = parents[first]
        return adopted

    def _follow_few(self, level: I32) -> tuple[I32, I32]:
        """Returns the objects that it has dealt with, and those that are left to do."""
        firsts, targets, parents = (array.data for array in (*self._graph[:2], self.parents))
        weak, put_off = None if self._weak is None else self._weak.data, []
        queue, done, closed = level.tolist(), 0, self.closed.data
        while 0 < len(queue) - done < 2 * _FEW and done < 1 << 16:
            source = queue[done]
            for edge in () if closed[source] else range(firsts[source], firsts[source + 1]):
                if parents[child := targets[edge]] != _UNREACHED:
                    continue
                if weak and weak[edge]:
                    put_off.append((source, child))
                else:
                    parents[child] = parents[source]
                    queue.append(child)
            done += 1
        if put_off:
            sources, children = np.array(put_off, np.int32).T
            self._put_off.append((sources, children))
        found = np.array(queue, np.int32)
        return found[:done], found[done:]
