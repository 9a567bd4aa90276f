"""Rows from several sources, laid over each other to make one unwind table."""

from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64, U16, U32
from ebpfprof.common.unwind_rules import RULE, Rule, RuleKind, UnwindTable

MAX_RULES = 1 << 16
MAX_SPAN = (1 << 32) - 1


NONE = Rule(RuleKind.NONE)
UNSUPPORTED = Rule(RuleKind.UNSUPPORTED)
ROOT = Rule(RuleKind.ROOT)
BEFORE_ROOT = Rule(RuleKind.BEFORE_ROOT)
SIGNAL = Rule(RuleKind.SIGNAL)

Range = tuple[int, int, Rule]
"""The start and end of some code, and its rule."""


class Layer(NamedTuple):
    """Rows sorted by pc, which counts from the table's origin. The last has rule 0."""

    pcs: U32
    rule_indexes: U16


class TableBuilder:
    """Collects rows. Unless they go on top, those added later only fill what is RuleKind.NONE."""

    def __init__(self, origin: int) -> None:
        self.origin = origin
        self._indexes = {NONE: 0, UNSUPPORTED: 1}
        self._rules = [NONE, UNSUPPORTED]
        self._rows = Layer(np.zeros(1, np.uint32), np.zeros(1, np.uint16))

    def __contains__(self, rule: Rule) -> bool:
        return rule in self._indexes

    def index(self, rule: Rule) -> int:
        """The rule's number in this table."""
        index = self._indexes.get(rule)
        if index is None:
            if len(self._rules) == MAX_RULES or not rule.fits():
                return self._indexes[UNSUPPORTED]
            index = self._indexes[rule] = len(self._rules)
            self._rules.append(rule)
        return index

    def layer(self, starts: I64, ends: I64, rule_indexes: U16) -> Layer:
        """Rows for address ranges that are sorted by start. Of two that overlap, the later wins."""
        keep = (starts >= self.origin) & (starts < ends) & (ends - self.origin <= MAX_SPAN)
        starts, ends, rule_indexes = starts[keep], ends[keep], rule_indexes[keep]
        before_gap = np.flatnonzero(ends < np.append(starts[1:], np.iinfo(np.int64).max))
        pcs = np.insert(starts, before_gap + 1, ends[before_gap]) - self.origin
        return Layer(pcs.astype(np.uint32), np.insert(rule_indexes, before_gap + 1, 0))

    def add_ranges(self, ranges: list[Range], on_top: bool = False) -> None:
        """Add rows in any order. For very many, `layer` and `add` are faster."""
        ranges = sorted(ranges)
        bounds = np.array([row[:2] for row in ranges], np.int64).reshape(-1, 2)
        indexes = np.array([self.index(rule) for _, _, rule in ranges], np.uint16)
        self.add(self.layer(bounds[:, 0], bounds[:, 1], indexes), on_top)

    def add(self, layer: Layer, on_top: bool = False) -> None:
        if len(layer.pcs) == 0:
            return
        # In two steps, so that each can free what the one before has made.
        self._rows = _overlaid(layer, self._rows) if on_top else _overlaid(self._rows, layer)
        self._rows = _merged(self._rows)

    def rule_at(self, address: int) -> Rule:
        if not 0 <= address - self.origin <= MAX_SPAN:
            return NONE
        row = self._rows.pcs.searchsorted(np.uint32(address - self.origin), "right") - 1
        return self._rules[int(self._rows.rule_indexes[row])]

    def indexes_at(self, addresses: I64) -> U16:
        rows = self._rows.pcs.searchsorted(addresses - self.origin, "right") - 1
        indexes: U16 = self._rows.rule_indexes[rows]
        return indexes

    def gaps(self, start: int, end: int) -> tuple[I64, I64]:
        """The starts and ends of what no row covers between two addresses."""
        pcs, indexes = self._rows
        rows = np.flatnonzero(indexes == 0)
        starts = np.maximum(pcs[rows].astype(np.int64) + self.origin, start)
        following = np.append(pcs[rows[:-1] + 1].astype(np.int64), MAX_SPAN)
        ends = np.minimum(following + self.origin, end)
        return starts[starts < ends], ends[starts < ends]

    def finish(self) -> UnwindTable:
        return UnwindTable(self.origin, *self._rows, np.array(self._rules, RULE).tobytes())


def _merged(layer: Layer) -> Layer:
    """Without empty rows, and without rows that repeat the one before."""
    keep = np.append(layer.pcs[:-1] != layer.pcs[1:], True)
    indexes = layer.rule_indexes[keep]
    differs = np.append(True, indexes[1:] != indexes[:-1])
    keep[keep] = differs
    return Layer(layer.pcs[keep], indexes[differs])


def _overlaid(upper: Layer, lower: Layer) -> Layer:
    # The smaller layer goes into the larger one, so that no index array is as long as a table.
    if len(upper.pcs) < len(lower.pcs):
        pcs, below, above = _interleave(lower, upper)
    else:
        pcs, above, below = _interleave(upper, lower)
    np.copyto(above, below, where=above == 0)
    return Layer(pcs, above)


def _interleave(large: Layer, small: Layer) -> tuple[U32, U16, U16]:
    """The pcs of both layers, and each layer's rule at them. Of equal pcs the last is right."""
    at = large.pcs.searchsorted(small.pcs, "right")
    # Before a layer's first row, index -1 finds its last row, which has rule 0.
    large_rules = np.insert(large.rule_indexes, at, large.rule_indexes[at - 1])
    lengths = np.diff(at + np.arange(len(at)), prepend=0, append=len(large_rules))
    small_rules = np.repeat(np.insert(small.rule_indexes, 0, 0), lengths)
    return np.insert(large.pcs, at, small.pcs), large_rules, small_rules
