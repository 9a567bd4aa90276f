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
        if len(times := self._times) > _MOST_READINGS:
            # The older the readings, the further apart.
            gaps = {
                n: (times[n + 1] - times[n - 1]) / (now - times[n])
                for n in range(1, len(times) - 1)
            }
            closest = min(gaps, key=gaps.__getitem__)
            del times[closest], self._sizes[closest]

    @property
    def half_ns(self) -> int:
        """It has grown in the last such time, and in the one before. 0 if there is no such time."""
        half = self._shortest_ns
        while self._times and self._times[-1] - 2 * half >= self._times[0] - half // 4:
            first, middle, last = (self._size_at(self._times[-1] - n * half) for n in (2, 1, 0))
            if min(middle - first, last - middle) >= self._least_bytes:
                return half
            half *= 2
        return 0

    @property
    def recent_gain(self) -> int:
        """In the second half of the time for which it was watched."""
        return self.gain_since((self._times[0] + self._times[-1]) // 2) if self._times else 0

    def gain_since(self, time: int) -> int:
        return self._sizes[-1] - self._size_at(time) if self._sizes else 0

    def _size_at(self, time: int) -> int:
        return self._sizes[min(bisect.bisect_left(self._times, time), len(self._sizes) - 1)]
