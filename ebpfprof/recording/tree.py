"""A call tree as flat arrays."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64, Bools, batches, runs
from ebpfprof.recording.array_ops import sort_with_order, sum_by
from ebpfprof.recording.labels import Label


class FunctionCost(NamedTuple):
    label: Label
    self_weight: int
    total: int


@dataclass(frozen=True)
class CallTree:
    """Node 0 is the root and its own parent. Nodes are breadth first, and siblings by name."""

    labels: list[Label]
    parent: I64
    label: I64
    depth: I64
    self_weight: I64

    @cached_property
    def total(self) -> I64:
        return self.subtree_sums(self.self_weight)

    def subtree_sums(self, values: I64) -> I64:
        sums = values.copy()
        for level in reversed(self.levels):
            np.add.at(sums, self.parent[level], sums[level].copy())
        return sums

    def below(self, marked: Bools) -> Bools:
        """The marked nodes, and all that they lead to."""
        below = marked.copy()
        for level in self.levels:
            below[level] |= below[self.parent[level]]
        return below

    def of_labels(self, test: Callable[[Label], int]) -> np.ndarray[Any, Any]:
        """For each node, the result of a function of its label."""
        return np.array(list(map(test, self.labels)))[self.label]

    def best_above(self, scores: np.ndarray[Any, Any]) -> I64:
        """For each node, the innermost node with the highest score on its path from the root."""
        best = np.arange(len(self.label))
        for level in self.levels:
            above = best[self.parent[level]]
            best[level] = np.where(scores[level] >= scores[above], best[level], above)
        return best

    def lefts(self) -> I64:
        """Where each node starts in a flame graph, in units of weight."""
        return self._offsets(self.total, 0)

    def children(self, node: int) -> range:
        first, end = np.searchsorted(self.parent, (node, node + 1)).tolist()
        return range(max(first, 1), end)

    def path(self, node: int) -> list[Label]:
        """From the process down to the node."""
        labels = []
        while node:
            labels.append(self.labels[self.label[node]])
            node = int(self.parent[node])
        return labels[::-1]

    def stacks(self) -> Iterator[tuple[I64, I64, I64]]:
        """Batches of the weighted stacks, sorted: weights, lengths, and labels process first."""
        leaves = np.flatnonzero(self.self_weight)
        leaves = leaves[self._preorder[leaves].argsort()]
        for batch in batches(self.depth[leaves]):
            nodes = leaves[batch]
            lengths = self.depth[nodes]
            yield self.self_weight[nodes], lengths, self.label[unroll(self.parent, nodes, lengths)]

    def outermost(self, nodes: I64) -> I64:
        """Those of the nodes that are not below another of them with the same label."""
        starts = self.label[nodes] * len(self.label) + self._preorder[nodes]
        starts, order = sort_with_order(starts)
        nodes = nodes[order]
        reach = np.maximum.accumulate(starts + self._sizes[nodes])
        return nodes[starts >= np.append(0, reach)[:-1]]

    def total_of(self, nodes: I64) -> int:
        """The weight under nodes of one label, counting recursion once."""
        return int(self.total[self.outermost(nodes)].sum())

    def functions(self) -> list[FunctionCost]:
        """Heaviest first, by self weight and then by total."""
        nodes = self.outermost(np.arange(len(self.label)))
        own = sum_by(self.label, self.self_weight, len(self.labels))
        total = sum_by(self.label[nodes], self.total[nodes], len(self.labels))
        order = np.lexsort((-total, -own))
        rows = zip(order.tolist(), own[order].tolist(), total[order].tolist(), strict=True)
        return [
            FunctionCost(self.labels[label], self_weight, total_weight)
            for label, self_weight, total_weight in rows
            if total_weight and self.labels[label].kind not in ("root", "process")
        ]

    @cached_property
    def levels(self) -> list[slice]:
        """The nodes of each depth from 1."""
        return list(runs(self.depth))[1:]

    @cached_property
    def _sizes(self) -> I64:
        return self.subtree_sums(np.ones(len(self.parent), np.int64))

    @cached_property
    def _preorder(self) -> I64:
        """Each node's rank in a depth-first walk."""
        return self._offsets(self._sizes, 1)

    def _offsets(self, widths: I64, indent: int) -> I64:
        before = widths.cumsum() - widths
        is_eldest = np.ones(len(widths), np.bool_)
        is_eldest[2:] = self.parent[2:] != self.parent[1:-1]
        eldest = np.flatnonzero(is_eldest)[is_eldest.cumsum() - 1]
        offsets: I64 = before - before[eldest] + indent
        offsets[0] = 0
        for level in self.levels:
            offsets[level] += offsets[self.parent[level]]
        return offsets


def unroll(parent: np.ndarray[Any, Any], nodes: I64, lengths: I64) -> I64:
    """The last `length` nodes of the path to each node, outermost first, all in a row."""
    order = (-lengths).argsort()
    nodes, places = nodes[order], lengths.cumsum()[order] - 1
    paths = np.empty(int(lengths.sum()), np.int64)
    longer = len(lengths) - np.bincount(lengths).cumsum()
    for step, count in enumerate(longer[:-1].tolist()):
        nodes = nodes[:count]
        paths[places[:count] - step] = nodes
        nodes = parent[nodes]
    return paths
