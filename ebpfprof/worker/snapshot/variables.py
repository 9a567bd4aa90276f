"""The binaries' variables as roots. They are read before and after the heaps are searched."""

from collections.abc import Iterator
from enum import IntEnum
from functools import partial

import numpy as np

from ebpfprof.common.arrays import I64, Bools
from ebpfprof.worker.snapshot.heap import Rank, Roots
from ebpfprof.worker.snapshot.live import Live
from ebpfprof.worker.snapshot.pointers import all_pointers
from ebpfprof.worker.snapshot.spans import Spans
from ebpfprof.worker.snapshot.target import Module, Target
from ebpfprof.worker.symbolize.demangle import function_name

_FEW = 8


class Tier(IntEnum):
    STEADY = 0
    CHANGING = 1
    """It may be a stale pointer to a freed block, whose address the head of a list has taken."""
    PASSING = 2
    """Another block may have been at that address when it was searched."""


class Variables:
    """Of one module."""

    def __init__(self, target: Target, module: Module, spans: Spans, into: Spans) -> None:
        self._target, self._module, self._spans, self._into = target, module, spans, into
        self._before = all_pointers(target.memory, spans, into)

    def lone_pointers(self) -> I64:
        """Without those of tables. Such a pointer often leads to a program's main structure."""
        slots, values = self._before
        if not len(slots):
            return values
        numbers = self._module.variables_at(slots)[1]
        lone: I64 = values[np.bincount(numbers)[numbers] <= _FEW]
        return lone

    def roots(self, live: Live) -> Iterator[Roots]:
        module, kept = self._module, self._target.kept
        slots, values = now = all_pointers(self._target.memory, self._spans, self._into)
        old_slots, old_values = self._before
        if not len(slots) + len(old_slots):
            return
        last, changing = kept.get((Variables, module.bias), (now, slots[:0]))
        moved, gone = ~_among(now, self._before), ~_among(self._before, now)
        changed = [changing, slots[moved], last[0][~_among(last, now)]]
        kept[Variables, module.bias] = now, (changing := np.unique(np.concatenate(changed)))

        names, numbers = module.variables_at(np.append(slots, old_slots[gone]))
        numbers, old_numbers = numbers[: len(slots)], numbers[len(slots) :]
        tiers = np.where(np.isin(slots, changing), Tier.CHANGING, Tier.STEADY)
        few = np.bincount(numbers, tiers == Tier.CHANGING)[numbers] <= _FEW
        tiers[moved & ~few] = Tier.PASSING

        def name(number: int) -> str:
            return variable_name(module, names[number])

        group = partial(Roots, Rank.NATIVE_GLOBAL, name, internal=bool(module.binary.runtimes))
        heads = np.flatnonzero(tiers == Tier.CHANGING)
        heads = heads[(~few[heads]).argsort(kind="stable")]
        for place, nodes in live.lists(slots[heads]):
            tiers[heads[place]] = Tier.PASSING
            repeated = np.full(len(nodes), numbers[heads[place]])
            yield group(repeated, nodes, Tier.CHANGING)
        for tier in Tier:
            own = tiers == tier
            yield group(numbers[own], values[own], tier)
        yield group(old_numbers, old_values[gone], Tier.PASSING)


def variable_name(module: Module, symbol: str) -> str:
    return function_name(symbol) if symbol else f"variables of {module.name}"


def _among(some: tuple[I64, I64], others: tuple[I64, I64]) -> Bools:
    """Whether each slot has the same value among the others, whose slots are in order."""
    places = others[0].searchsorted(some[0])
    same: Bools = np.append(others[0], 0)[places] == some[0]
    same &= np.append(others[1], 0)[places] == some[1]
    return same
