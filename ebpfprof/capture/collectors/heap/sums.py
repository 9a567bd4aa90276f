"""Columns of integers, summed by stack and one further number."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from ebpfprof.common.arrays import I64, U64, Bools
from ebpfprof.recording.model import Unmeasured


class Sums(NamedTuple):
    stacks: U64
    parts: I64
    """A thread or a bucket."""
    values: I64
    """A row for each stack and part."""

    @classmethod
    def empty(cls, columns: int) -> Self:
        return cls(np.zeros(0, np.uint64), np.zeros(0, np.int64), np.zeros((0, columns), np.int64))

    @classmethod
    def of(cls, stacks: U64, parts: np.ndarray[Any, Any], *columns: np.ndarray[Any, Any]) -> Self:
        """Equal keys are merged by `plus`."""
        return cls(stacks, parts.astype(np.int64), np.stack(columns, 1).astype(np.int64))

    def take(self, chosen: Bools) -> "Sums":
        return Sums(self.stacks[chosen], self.parts[chosen], self.values[chosen])

    def negated(self) -> "Sums":
        return self._replace(values=-self.values)

    def times_by_part(self, factors: Mapping[int, float]) -> "Sums":
        """Parts without a factor become 0."""
        return self.times(np.array([factors.get(part, 0) for part in self.parts.tolist()])[:, None])

    def times(self, factor: float | np.ndarray) -> "Sums":
        return self._replace(values=np.rint(self.values * factor).astype(np.int64))

    def plus(self, *others: "Sums") -> "Sums":
        """Rows that sum to nothing are left out."""
        stacks, parts, values = map(np.concatenate, zip(self, *others, strict=True))
        if not len(stacks):
            return self
        order = np.lexsort((parts, stacks))
        stacks, parts = stacks[order], parts[order]
        starts = np.flatnonzero(np.append(True, (np.diff(stacks) != 0) | (np.diff(parts) != 0)))
        summed = Sums(stacks[starts], parts[starts], np.add.reduceat(values[order], starts))
        return summed.take(np.count_nonzero(summed.values, axis=1) > 0)

    def at_most(self, rows: int) -> "Sums":
        """When there are more, the lesser half by the first column goes to [other]."""
        if len(self.stacks) <= rows:
            return self
        stacks = self.stacks.copy()
        stacks[self.values[:, 0].argsort()[: -rows // 2]] = Unmeasured.OTHER
        return self._replace(stacks=stacks).plus()
