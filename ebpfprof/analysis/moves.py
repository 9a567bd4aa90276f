"""Finds code that only moved under another caller, as under a decorator. It has not changed.

A function that gains callees has become dearer only if they are not missing elsewhere. The side on
which it has more is the `gainer`, and the other the `loser`.
"""

import numpy as np

from ebpfprof.analysis import noise
from ebpfprof.analysis.sample_pool import SamplePool
from ebpfprof.common.arrays import F64, I64, Bools
from ebpfprof.recording.array_ops import distinct, sum_by

_MOST_MOVED = 25
_CALL_EVIDENCE, _GROUP_EVIDENCE = 9.0, 4.0
"""G statistics: three standard deviations for one call of many, and two for all together."""
_CALL_EXPLAINS, _GROUP_EXPLAINS = 0.25, 0.5
"""The share of the gain that must be missing elsewhere."""
_NEARLY_ALL = 0.9
_LEAST_FALL = 0.1
_LEAST_OUTSIDE = 0.05
"""Of the total. A new function may be above everything, and leave nothing to judge a share by."""


class _Split:
    """One side's samples inside a function and outside of it, without those that have moved."""

    def __init__(self, pool: SamplePool, function: int, count: int) -> None:
        self.pool, self._count = pool, count
        self.under = pool.tree.below(pool.function == function)
        self.callees: Bools = self.under & (pool.function != function)
        self.weights = np.where(pool.scope(callees=True), pool.tree.self_weight, 0)
        self.whole = int(self.weights.sum())

    @property
    def inside(self) -> int:
        return int(self.weights[self.under].sum())

    @property
    def outside(self) -> float:
        return max(float(self.weights[~self.under].sum()), _LEAST_OUTSIDE * self.whole)

    def inside_costs(self) -> I64:
        nodes, totals = self._totals(self.callees)
        return sum_by(self.pool.function[nodes], totals, self._count)

    def outside_calls(self) -> tuple[I64, I64]:
        """A number for each pair of callee and caller, and the weight under it."""
        nodes, totals = self._totals(~self.under)
        function = self.pool.function
        return function[nodes] * self._count + function[self.pool.tree.parent[nodes]], totals

    def outside_under(self, functions: Bools) -> int:
        nodes = self.pool.tree.below(functions[self.pool.function])
        return int(self.weights[nodes & ~self.under].sum())

    def topmost_callees(self, functions: Bools) -> I64:
        """Those of the functions that are inside, with none of the others between."""
        tree, marked = self.pool.tree, self.callees & functions[self.pool.function]
        topmost = marked & ~tree.below(marked)[tree.parent] & (tree.subtree_sums(self.weights) > 0)
        return self.pool.function[topmost]

    def drop(self, function: int) -> None:
        tree, own = self.pool.tree, self.pool.function == function
        self.weights[tree.below(own & self.under) | (tree.below(own) & ~self.under)] = 0

    def _totals(self, within: Bools) -> tuple[I64, I64]:
        tree = self.pool.tree
        nodes = tree.outermost(np.flatnonzero(within))
        return nodes, tree.subtree_sums(np.where(within, self.weights, 0))[nodes]


def moved_callees(
    function: int, more: SamplePool, less: SamplePool, count: int, least_scale: float
) -> tuple[int, ...] | None:
    """The callees that a function has on the side `more`, and that others have on the side `less`.

    None if many small ones explain the rest of its gain. `count` is the number of functions.
    Drift cannot take a weight of `less` below `least_scale` times that in `more`.
    """
    gainer, loser = (_Split(pool, function, count) for pool in (more, less))
    scale, moved = gainer.whole / loser.whole, list[int]()
    while len(moved) < _MOST_MOVED:
        calls, before, after = _calls(loser, gainer)
        gain = gainer.inside_costs() - loser.inside_costs() * scale
        missing = np.maximum(before * scale - after, 0)
        fell = _fell(before, after, loser, gainer, _CALL_EVIDENCE)
        # A call that is nearly all of the outside has no share to lose, only cost.
        dominant = before >= _NEARLY_ALL * loser.outside
        fell |= dominant & (after < before * least_scale)
        loss = np.bincount(calls // count, fell * missing, count)
        offset = np.where(loss >= _CALL_EXPLAINS * gain, np.minimum(gain, loss), 0)
        if offset.max() <= 0:
            break
        moved.append(min(np.flatnonzero(offset == offset.max()).tolist(), key=more.mean_depth))
        gainer.drop(moved[-1])
        loser.drop(moved[-1])

    calls, before, after = _calls(loser, gainer)
    elsewhere, group = np.zeros(count, np.bool_), np.zeros(count, np.bool_)
    elsewhere[calls[before + after > 0] // count] = True
    group[gainer.topmost_callees(elsewhere)] = True
    before, after = (np.array([side.outside_under(group)], float) for side in (loser, gainer))
    explains = before * scale - after >= _GROUP_EXPLAINS * (gainer.inside - loser.inside * scale)
    if (explains & _fell(before, after, loser, gainer, _GROUP_EVIDENCE)).all():
        return None
    return tuple(moved)


def _calls(loser: _Split, gainer: _Split) -> tuple[I64, F64, F64]:
    """The calls outside of the function, and their weights on each side."""
    (first, before), (second, after) = loser.outside_calls(), gainer.outside_calls()
    calls, places = distinct(np.concatenate((first, second)))
    before = sum_by(places[: len(first)], before, len(calls))
    after = sum_by(places[len(first) :], after, len(calls))
    return calls, before.astype(float), after.astype(float)


def _fell(before: F64, after: F64, loser: _Split, gainer: _Split, needed: float) -> Bools:
    """Compares shares of the samples outside the function, which its growth does not change."""
    unit_a, unit_b = loser.pool.sample_weight, gainer.pool.sample_weight
    whole_a, whole_b = loser.outside, gainer.outside
    evidence = noise.evidence(before / unit_a, whole_a / unit_a, after / unit_b, whole_b / unit_b)
    odds_fell = after * (whole_a - before) < (1 - _LEAST_FALL) * before * (whole_b - after)
    return (evidence >= needed) & odds_fell
