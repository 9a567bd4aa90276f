"""Backs off from a target whose breakpoints could not be set or removed in time."""

import time

from ebpfprof.capture.probes.probe import CannotProbe
from ebpfprof.common.units import MILLISECOND

_LATE_NS = 20 * MILLISECOND
_STALL_NS = 250 * MILLISECOND
_STALLS_TO_STOP = 4
_FORGIVEN = 0.005
"""The share of a stall that each smooth window cancels: a long run meets a few by chance."""
_BACK_OFF = 10
_STALLED = (
    "setting or removing its breakpoints stalled again and again, last for {seconds:.1f} s: some "
    "process that maps the same files holds its own memory map for long, as MAP_POPULATE does"
)


class StallBackoff:
    def __init__(self) -> None:
        self.not_before = 0
        """No window is to open until then."""
        self._count = 0.0

    def note(self, nanoseconds: int) -> None:
        """Takes the time for which the target stayed armed outside its window."""
        if nanoseconds > _LATE_NS:
            self.not_before = time.monotonic_ns() + _BACK_OFF * nanoseconds
        if nanoseconds <= _STALL_NS:
            self._count = max(0.0, self._count - _FORGIVEN)
        else:
            self._count += 1
            if self._count > _STALLS_TO_STOP - 1:
                raise CannotProbe(_STALLED.format(seconds=nanoseconds / 1e9))
