"""A copy of some of the heap, which is read as the target's memory is."""

from typing import Any

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.worker.snapshot.memory import Memory

_LONGEST_HEADER = 256
"""An object's class and length lie within this."""


class Copy:
    def __init__(self, memory: Memory, spans: list[tuple[int, int]]) -> None:
        """The spans are read in the order given."""
        sizes = np.array([end - start for start, end in spans], np.int64)
        starts, places = np.array([start for start, _ in spans], np.int64), sizes.cumsum() - sizes
        self._data = np.zeros(sizes.sum() + 8, np.uint8)
        for start, place, size in zip(starts, places, sizes, strict=True):
            memory.read_into(self._data[place : place + size], start)
        order = starts.argsort()
        self._starts, self._biases = starts[order], (starts - places)[order]

    def array(self, address: int, count: int, dtype: Any) -> np.ndarray:
        place = int(self._places(np.array([address]))[0])
        values: np.ndarray = self._data[place:].view(dtype)[:count]
        return values

    def gather(self, addresses: I64, dtype: Any) -> np.ndarray:
        """The addresses are aligned. Outside the copy the values mean nothing."""
        values: np.ndarray = self._data.view(dtype)
        return values.take(self._places(addresses) >> values.itemsize.bit_length() - 1, mode="clip")

    def _places(self, addresses: I64) -> I64:
        span = self._starts.searchsorted(addresses, "right") - 1 if len(self._starts) > 1 else 0
        places: I64 = addresses - self._biases[span]
        return places


Source = Memory | Copy


def copy_of(source: Source, start: int, end: int) -> Copy:
    """It holds at least the range, and the headers of the objects that start in it."""
    return source if isinstance(source, Copy) else Copy(source, [(start, end + _LONGEST_HEADER)])
