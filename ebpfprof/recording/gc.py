"""What a recording holds about garbage collection besides its profiles: facts of kind `gc`."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import zip_longest

import msgspec
import numpy as np

from ebpfprof.recording.facts import Fact

HEAP_READINGS = {"heap_bytes": "gc_heap_bytes", "live_bytes": "gc_live_bytes"}

_DECADE = sorted({round(10 ** (2 + step / 100)) for step in range(100)} | {250, 500})
PAUSE_BOUNDS = np.array([bound * 10**power for power in range(11) for bound in _DECADE], np.int64)
"""Upper bounds of buckets, in nanoseconds. They are about 2% apart, and include round numbers."""


class Pause(msgspec.Struct, frozen=True, array_like=True):
    start_ns: int
    ns: int
    weight: int
    """The weight of its event in `gc_pause`, by which its stack is found; 0 if it has none."""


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

    def joined(self, later: "Generation") -> "Generation":
        buckets = Counter(dict(self.buckets)) + Counter(dict(later.buckets))
        return msgspec.structs.replace(
            later,
            buckets=sorted(buckets.items()),
            longest=sorted(self.longest + later.longest, key=lambda pause: -pause.ns),
            **_sums(self, later, "collections", "pause_ns", "paused_ns"),
            **_sums(self, later, "reclaimed_bytes", "reclaimed_objects"),
        )


class GcSummary(Fact):
    """One runtime in one process. Pauses and collections are those seen while probes were armed."""

    kind = "gc"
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
        """The share of the observed wall time."""
        return min(1.0, paused_ns / max(1, self.armed_ns))

    def joined(self, later: "GcSummary") -> "GcSummary":
        """Adds the same process's summary from a daemon's later run, whose id and sizes win."""
        peaks = [each.peak_heap_bytes for each in (self, later) if each.peak_heap_bytes is not None]
        covered = sum(each.allocation_coverage * each.watched_ns for each in (self, later))
        watched = self.watched_ns + later.watched_ns
        return msgspec.structs.replace(
            later,
            generations=[
                one.joined(other) if one and other else one or other
                for one, other in zip_longest(self.generations, later.generations)
            ],
            peak_heap_bytes=max(peaks, default=None),
            allocation_coverage=covered / watched if watched else later.allocation_coverage,
            **_sums(self, later, "watched_ns", "armed_ns", "paused_ns", "late_ns"),
            **_sums(self, later, "allocated_bytes", "allocated_objects"),
        )


def across_runs(summaries: Iterable[GcSummary], latest: Callable[[int], int]) -> list[GcSummary]:
    """One for each runtime of each process. `latest` gives a process's id in its last run."""
    found: dict[tuple[int, str], GcSummary] = {}
    for summary in sorted(summaries, key=lambda summary: summary.process):
        key = latest(summary.process), summary.runtime
        found[key] = found[key].joined(summary) if key in found else summary
    return list(found.values())


def _sums(one: object, other: object, *fields: str) -> dict[str, int]:
    """The sum of each field that is known in either object."""
    pairs = {field: (getattr(one, field), getattr(other, field)) for field in fields}
    return {field: sum(filter(None, pair)) for field, pair in pairs.items() if pair != (None, None)}
