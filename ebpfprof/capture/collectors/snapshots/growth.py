"""Notices that a process's anonymous memory keeps growing."""

import bisect

_MOST_READINGS = 64


class GrowthWatch:
    def __init__(self, shortest_ns: int, least_bytes: int) -> None:
        self._shortest_ns, self._least_bytes = shortest_ns, least_bytes
        self._times: list[int] = []
        self._sizes: list[int] = []

    def add(self, now: int, size: int) -> None:
        self._times.append(now)
        self._sizes.append(size)
        if len(self._times) > _MOST_READINGS:
            for readings in (self._times, self._sizes):
                del readings[1 : _MOST_READINGS // 2 : 2]

    @property
    def grows(self) -> bool:
        """It has grown in both halves of the last seconds, or minutes, or hours."""
        half = self._shortest_ns
        while self._times and self._times[-1] - 2 * half >= self._times[0] - half // 4:
            first, middle, last = (self._size_at(self._times[-1] - n * half) for n in (2, 1, 0))
            if min(middle - first, last - middle) >= self._least_bytes:
                return True
            half *= 2
        return False

    def gain_since(self, time: int) -> int:
        return self._sizes[-1] - self._size_at(time) if self._sizes else 0

    def _size_at(self, time: int) -> int:
        return self._sizes[min(bisect.bisect_left(self._times, time), len(self._sizes) - 1)]
