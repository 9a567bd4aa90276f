"""Looks up a window's process and scales by its number, which is all that BPF records."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ebpfprof.capture.collectors.heap.own_time import Bounded
from ebpfprof.capture.collectors.heap.tracker import HeapTracker
from ebpfprof.common.arrays import Bools, Rows


class ScaledWindow(NamedTuple):
    number: int
    tracker: HeapTracker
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
        return self.tracker.continuous == self.number and not self.tracker.closed


class WindowIndex:
    def __init__(self) -> None:
        # A window in which the process execs has a part for each program, in order.
        self._parts: dict[int, dict[HeapTracker, ScaledWindow]] = {}

    def add(self, window: ScaledWindow) -> None:
        self._parts.setdefault(window.number, {})[window.tracker] = window

    def split(
        self, numbers: np.ndarray[Any, Any], times: np.ndarray[Any, Any]
    ) -> Iterator[tuple[ScaledWindow, Bools]]:
        """The rows of each known window, given for each row a time in its program's life."""
        for number in np.unique(numbers).tolist():
            left = numbers == number
            for window in self._parts.get(number, {}).values():
                end = window.tracker.image.end
                if (own := left if end is None else left & (times < end)).any():
                    yield window, own
                    left = left & ~own

    def forget(self, before: int) -> None:
        for number, parts in list(self._parts.items()):
            if all(window.end < before and not window.open for window in parts.values()):
                del self._parts[number]
