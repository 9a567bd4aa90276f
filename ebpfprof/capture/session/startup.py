"""What the start of a run waits for, in which order, and for how long."""

import time

from ebpfprof.capture.process.images import Image
from ebpfprof.capture.session.collector_set import CollectorSet
from ebpfprof.capture.stacks.tables import Tables
from ebpfprof.common.units import SECOND

PATIENCE_NS = 5 * SECOND
_HOLD_NS = 60 * SECOND


class Startup:
    def __init__(self, tables: Tables, collectors: CollectorSet, can_wait: bool) -> None:
        """`can_wait` if the target has yet to start, so that waiting loses nothing."""
        self._tables, self._collectors, self._can_wait = tables, collectors, can_wait
        self._last_moment = time.monotonic_ns() + _HOLD_NS
        self.deadline = self._last_moment if can_wait else time.monotonic_ns() + PATIENCE_NS
        """Sampling starts by then."""
        self._held_back: dict[Image, None] | None = None if can_wait else {}

    @property
    def complete(self) -> bool:
        """Every probe is ready and, unless that takes too long, every table is loaded."""
        now = time.monotonic_ns()
        if self._tables.loading and now < self.deadline:
            return False
        return (not self._held_back and self._collectors.prepared) or now >= self._last_moment

    @property
    def may_sample(self) -> bool:
        """A large table takes so long that sampling starts without it."""
        return self.complete or (not self._can_wait and self._tables.slow)

    @property
    def holds_back(self) -> bool:
        return bool(self._held_back)

    def after_tables(self, changed: list[Image], now: int) -> list[Image]:
        """Holds images back at first: a search for probe sites would delay the first tables."""
        if self._held_back is None:
            return changed
        self._held_back.update(dict.fromkeys(changed))
        if self._tables.loading and now < self.deadline - SECOND:
            return []
        released, self._held_back = list(self._held_back), None
        return released
