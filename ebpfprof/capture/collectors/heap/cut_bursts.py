"""Bounds the unseen rest of each burst that ended a time in which the probes stayed armed.

Windows at random times stand for the time between them. This time is not random: it goes
unwatched because it is dense with calls, and it may be far too short for a later window to meet.
"""

from msgspec import Struct

from ebpfprof.capture.collectors.heap.sums import Sums
from ebpfprof.capture.probes.probe import Window
from ebpfprof.common.arrays import Rows
from ebpfprof.common.units import SECOND

_LONGEST = 100
"""If nothing is known of their lengths, one burst in so many lasts so many times as long."""
_LONE_BYTES = 128 << 10
"""A stack's only block is no part of a burst if it is this large."""
_MOST_OPEN = 4
_MOST_STACKS = 2000


class _Stretch(Struct):
    """The blocks and bytes of its last two tallies, which are taken once a second."""

    earlier: Sums = Sums.empty(2)
    last: Sums = Sums.empty(2)
    earlier_at: int = 0
    last_at: int = 0
    cut_at: int | None = None

    @property
    def unseen(self) -> Sums:
        if self.cut_at is None:
            return Sums.empty(2)
        seconds = max(self.cut_at - self.earlier_at, 0) / SECOND
        usual = self.earlier.times(seconds if seconds < 1.5 else 0)  # or a second had no calls
        burst = self.last.plus(usual.negated())
        blocks, size = burst.values.T
        return burst.take((size > 0) & (blocks > (size >= _LONE_BYTES))).times(_LONGEST)


class CutBursts:
    def __init__(self) -> None:
        self._settled = Sums.empty(2)
        self._open: dict[int, _Stretch] = {}
        """By window number. Their tallies come a second or two late."""

    @property
    def unseen(self) -> Sums:
        """The most blocks and bytes that were missed, by stack."""
        return self._settled.plus(*(stretch.unseen for stretch in self._open.values()))

    def add_slice(self, window: Window) -> None:
        stretch = self._open.setdefault(window.number, _Stretch())
        stretch.cut_at = window.end if window.amid_burst else None
        if len(self._open) > _MOST_OPEN:
            oldest = self._open.pop(min(self._open))
            self._settled = self._settled.plus(oldest.unseen).at_most(_MOST_STACKS)

    def add_tallies(self, rows: Rows, allocated: Rows, now: int) -> None:
        for number, stretch in self._open.items():
            if number in rows["window"]:
                own = allocated[allocated["window"] == number]
                sums = Sums.of(own["stack"], own["tid"] * 0, own["blocks"], own["bytes"])
                stretch.earlier, stretch.last = stretch.last, sums
                stretch.earlier_at, stretch.last_at = stretch.last_at, now
