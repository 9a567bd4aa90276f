"""Sets of addresses."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Self

import numpy as np

from ebpfprof.common.arrays import I64, Bools

_END = 1 << 62


class Spans:
    """Ranges in ascending order, which neither overlap nor touch."""

    def __init__(self, starts: I64, ends: I64) -> None:
        """The union of any ranges."""
        starts, ends = np.asarray(starts, np.int64), np.asarray(ends, np.int64)
        order = np.flatnonzero(starts < ends)
        order = order[starts[order].argsort(kind="stable")]
        starts, ends = starts[order], np.maximum.accumulate(ends[order])
        apart = np.ones(len(starts) + 1, np.bool_)
        apart[1:-1] = starts[1:] > ends[:-1]
        self.starts: I64 = starts[apart[:-1]]
        self.ends: I64 = ends[apart[1:]]

    @classmethod
    def of(cls, pairs: Iterable[tuple[int, int]] = ()) -> Self:
        return cls(*np.array(list(pairs), np.int64).reshape(-1, 2).T)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self.starts.tolist(), self.ends.tolist(), strict=True)

    def __len__(self) -> int:
        return len(self.starts)

    def __or__(self, other: "Spans") -> "Spans":
        return Spans(np.append(self.starts, other.starts), np.append(self.ends, other.ends))

    def __invert__(self) -> "Spans":
        return Spans(np.append(0, self.ends), np.append(self.starts, _END))

    def __sub__(self, other: "Spans") -> "Spans":
        return ~(~self | other)

    def __and__(self, other: "Spans") -> "Spans":
        return self - ~other

    @property
    def size(self) -> int:
        return int(self._before[-1])

    def bridged(self, gap: int) -> "Spans":
        """With the gaps of up to this size filled."""
        wider = Spans(self.starts, self.ends + gap)
        return Spans(wider.starts, wider.ends - gap)

    def holds(self, addresses: I64) -> Bools:
        inside: Bools = self._borders.searchsorted(addresses, "right") & 1 == 1
        return inside

    def covered(self, starts: I64, ends: I64) -> I64:
        """How many bytes of each range are in the set."""
        return self._size_below(ends) - self._size_below(starts)

    def _size_below(self, addresses: I64) -> I64:
        whole = self.ends.searchsorted(addresses, "right")
        size: I64 = self._before[whole] + np.maximum(addresses - self._borders[2 * whole], 0)
        return size

    @cached_property
    def _borders(self) -> I64:
        return np.append(np.column_stack([self.starts, self.ends]), np.iinfo(np.int64).max)

    @cached_property
    def _before(self) -> I64:
        return np.append(0, (self.ends - self.starts).cumsum())
