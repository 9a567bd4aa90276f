"""Which process, and how much time, a window's number stands for."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ebpfprof.capture.collectors.heap.account import Account
from ebpfprof.capture.collectors.heap.own_time import Bounded
from ebpfprof.common.arrays import Bools, Rows


class Origin(NamedTuple):
    number: int
    account: Account
    usual: Bounded
    """The scale of a thread that is not in `by_thread`."""
    by_thread: dict[int, Bounded]
    span_ns: int
    start: int
    end: int
    continuous: bool

    def scales(self, tids: Rows) -> np.ndarray[Any, Any]:
        """The least, the likely and the most that each of these threads' calls stands for."""
        distinct, places = np.unique(tids, return_inverse=True)
        scales = [self.by_thread.get(tid, self.usual) for tid in distinct.tolist()]
        return np.array(scales, float).reshape(-1, 3)[places].T

    @property
    def open(self) -> bool:
        """Every free of its blocks is still being seen."""
        return self.account.continuous == self.number and not self.account.closed


class Origins:
    def __init__(self) -> None:
        # A window in which the process execs has a part for each program, in order.
        self._parts: dict[int, dict[Account, Origin]] = {}

    def add(self, origin: Origin) -> None:
        self._parts.setdefault(origin.number, {})[origin.account] = origin

    def split(
        self, numbers: np.ndarray[Any, Any], times: np.ndarray[Any, Any]
    ) -> Iterator[tuple[Origin, Bools]]:
        """The rows of each known window, given for each row a time in its program's life."""
        for number in np.unique(numbers).tolist():
            left = numbers == number
            for origin in self._parts.get(number, {}).values():
                end = origin.account.image.end
                if (own := left if end is None else left & (times < end)).any():
                    yield origin, own
                    left = left & ~own

    def forget(self, before: int) -> None:
        for number, parts in list(self._parts.items()):
            if all(origin.end < before and not origin.open for origin in parts.values()):
                del self._parts[number]
