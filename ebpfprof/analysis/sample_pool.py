"""One side of a comparison: the samples that no change has explained yet."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ebpfprof.arch import ABI
from ebpfprof.common.arrays import F64, I64, Bools
from ebpfprof.common.units import MILLISECOND
from ebpfprof.recording import query
from ebpfprof.recording.array_ops import sum_by
from ebpfprof.recording.chunks import EventRows
from ebpfprof.recording.labels import TRUNCATED, Label
from ebpfprof.recording.merge import merged_tree
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.schema import UNMEASURED_ROOT
from ebpfprof.recording.selection import Selection

SLICES = 10


class Part(NamedTuple):
    """Some samples of one side."""

    slices: F64
    """Their weight in each tenth of the time."""
    variance: float
    """The variance of their total weight, from sampling alone."""

    @property
    def weight(self) -> float:
        return float(self.slices.sum())


class SamplePool:
    """`stable` matches a label across builds, and `numbers` numbers those for both sides."""

    def __init__(
        self,
        recording: Recording,
        selection: Selection,
        stable: Callable[[Label], Label],
        numbers: dict[Label, int],
    ) -> None:
        start, end = recording.span(selection)
        self.duration_ns = end - start
        parts = _sliced(recording, selection, start, self.duration_ns)
        rows = EventRows.joined(parts)
        self.tree, self._nodes = merged_tree(recording, selection, rows, stable)
        self._slices = np.arange(len(parts)).repeat([len(part.times) for part in parts])
        self._weights = rows.weights
        self._squares = rows.weights.astype(float) ** 2 / np.maximum(rows.counts, 1)

        tree = self.tree
        self.function: I64 = tree.of_labels(lambda f: numbers.setdefault(stable(f), len(numbers)))
        self._outermost = tree.outermost(np.arange(len(tree.label)))
        self._in_code = tree.of_labels(lambda label: label.is_code)
        self._complete: Bools = ~tree.below(tree.of_labels(lambda label: label == TRUNCATED))
        # An interrupt is the machine's work, whichever function it happens to stop.
        interrupts = tree.of_labels(lambda label: label.function.startswith(ABI.interrupt_entries))
        self._left: Bools = self._in_code & ~tree.below(interrupts)
        measured = self.part(self._left)
        self.sample_weight = measured.variance / measured.weight if measured.weight > 0 else 1.0
        """What one sample typically stands for."""
        self.samples = int(rows.counts[self._in_code[self._nodes]].sum())
        self.weight = int(tree.total[0])

    def scope(self, *, callees: bool) -> Bools:
        """The nodes to judge by. A truncated stack cannot tell whom its samples were under."""
        return self._left & self._complete if callees else self._left

    def costs(self, functions: int, *, callees: bool) -> tuple[I64, int]:
        """The weight of each function, and of the whole scope."""
        weights = np.where(self.scope(callees=callees), self.tree.self_weight, 0)
        if not callees:
            return sum_by(self.function, weights, functions), int(weights.sum())
        totals = self.tree.subtree_sums(weights)
        nodes = self._outermost
        return sum_by(self.function[nodes], totals[nodes], functions), int(totals[0])

    def nodes_of(self, function: int, *, callees: bool, without: Sequence[int] = ()) -> Bools:
        """`without` leaves some of the callees out."""
        nodes: Bools = self.function == function
        if callees:
            nodes = self.tree.below(nodes)
        if without:
            nodes &= ~self.tree.below(nodes & np.isin(self.function, without))
        return nodes & self.scope(callees=callees)

    def part(self, nodes: Bools) -> Part:
        rows = nodes[self._nodes]
        slices = sum_by(self._slices[rows], self._weights[rows], SLICES)
        return Part(slices.astype(float), float(self._squares[rows].sum()))

    def mean_depth(self, function: int) -> float:
        nodes = self._outermost[self.function[self._outermost] == function]
        weights = self.tree.total[nodes]
        return float(self.tree.depth[nodes] @ weights.astype(float) / max(weights.sum(), 1))

    def main_caller(self, function: int) -> Label | None:
        """The one that more than half of the function's weight comes through."""
        nodes = self._outermost[self.function[self._outermost] == function]
        tree = self.tree
        weights = sum_by(tree.label[tree.parent[nodes]], tree.total[nodes], len(tree.labels))
        caller = tree.labels[int(weights.argmax())]
        return caller if caller.is_code and weights.max() * 2 > weights.sum() else None

    def remove(self, nodes: Bools) -> None:
        self._left &= ~nodes


def _sliced(recording: Recording, selection: Selection, start: int, length: int) -> list[EventRows]:
    if selection.kind.level:
        # A level is what is left of many events, so count it in events of the usual size.
        rows, changes = query.totals(recording, selection), query.events(recording, selection)
        changes = changes.take(recording.stacks.root[changes.stacks] < UNMEASURED_ROOT)
        usual = max(int(np.abs(changes.weights).sum()) // max(int(changes.counts.sum()), 1), 1)
        rows = rows.take(rows.weights > 0)
        return [rows._replace(counts=np.minimum(rows.weights // usual + 1, rows.counts))]
    step = length // SLICES // MILLISECOND * MILLISECOND
    borders = [*(start + step * index for index in range(SLICES)), selection.end_ns]
    return [
        query.totals(recording, selection._replace(start_ns=first, end_ns=end))
        for first, end in pairwise(borders)
    ]
