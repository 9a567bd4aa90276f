"""What a recording holds about garbage collection besides its profiles: facts of kind `gc`."""

import math

import msgspec
import numpy as np

HEAP_READINGS = {"heap_bytes": "gc_heap_bytes", "live_bytes": "gc_live_bytes"}

_DECADE = sorted({round(10 ** (2 + step / 100)) for step in range(100)} | {250, 500})
PAUSE_BOUNDS = np.array([bound * 10**power for power in range(11) for bound in _DECADE], np.int64)
"""Upper bounds of buckets, in nanoseconds. They are about 2% apart, and include round numbers."""


class Pause(msgspec.Struct, frozen=True, array_like=True):
    start_ns: int
    ns: int
    weight: int
    """Of its event in `gc_pause`, by which its stack is found; 0 if it has none."""


class Generation(msgspec.Struct, frozen=True):
    name: str
    collections: int
    pause_ns: int
    paused_ns: int
    """Like `pause_ns`, but pauses that overlap count once."""
    buckets: list[tuple[int, int]]
    """Upper bounds, each with its count of pauses."""
    longest: list[Pause]
    reclaimed_bytes: int | None = None
    reclaimed_objects: int | None = None

    @property
    def pauses(self) -> int:
        return sum(count for _, count in self.buckets)

    @property
    def max_pause_ns(self) -> int | None:
        return self.longest[0].ns if self.longest else None

    def percentile(self, share: float) -> int | None:
        rank = math.ceil(share * self.pauses)
        for bound, count in self.buckets:
            if (rank := rank - count) <= 0:
                return min(bound, self.max_pause_ns or bound)
        return None


class GcSummary(msgspec.Struct, frozen=True):
    """One runtime in one process. Pauses and collections are those seen while probes were armed."""

    pid: int
    process: int
    runtime: str
    title: str
    watched_ns: int
    armed_ns: int
    paused_ns: int
    generations: list[Generation]
    heap_bytes: int | None = None
    peak_heap_bytes: int | None = None
    live_bytes: int | None = None
    allocated_bytes: int | None = None
    allocated_objects: int | None = None
    allocation_coverage: float = 1.0
    allocation: str | None = None
    late_ns: int = 0
    """The process ran this long before its probes were first armed. Part of `watched_ns`."""

    @property
    def coverage(self) -> float:
        return self.armed_ns / max(1, self.watched_ns)

    def share(self, paused_ns: int) -> float:
        """Of wall time."""
        return min(1.0, paused_ns / max(1, self.armed_ns))
