"""Who waits for locks, who holds them, and who allocates while holding one."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import TypeVar

import msgspec

from ebpfprof.analysis.coverage import SwitchTimes, armed_time
from ebpfprof.analysis.heap.sites import AllocationSite
from ebpfprof.analysis.heap.usage import Heap
from ebpfprof.analysis.waiting.waits import LongestWait, ProfileTime, WaitProfiles
from ebpfprof.common.units import MILLISECOND
from ebpfprof.recording.labels import Label, Source
from ebpfprof.recording.reader import Recording

K = TypeVar("K", bound=Hashable)

_MOST_LINES = 200
_ARMING_NS = 50 * MILLISECOND
_UNREPORTED_NS = 1500 * MILLISECOND
"""A live recording does not yet have the armed intervals of its last moments."""


class LockedAllocations(Source, kw_only=True):
    watched: int
    """The allocations that were seen while the lock probes stayed armed."""
    under_lock: int
    under_lock_share: float


class LockSummary(msgspec.Struct):
    lock_wait: ProfileTime | None
    lock_held: ProfileTime | None
    longest: LongestWait | None
    coverage: float | None
    allocations: list[LockedAllocations] | None


class Locks(WaitProfiles):
    profiles, for_lock = ("lock_wait", "lock_held"), True

    def __init__(self, recording: Recording, heap: Heap) -> None:
        super().__init__(recording)
        self._heap = heap

    @cached_property
    def coverage(self) -> float | None:
        """The share of the probed processes' time in which the lock probes were armed."""
        recording = self._recording
        armed = armed_time(recording, "locks") if "lock_held" in self.recorded else Counter[int]()
        switching, wanted = SwitchTimes(recording), 0
        end = recording.duration_ns - (0 if recording.finished else _UNREPORTED_NS)
        for process in filter(None, map(recording.processes.get, armed)):
            until = max(process.start_ns, min(process.end_ns or end, end) - _ARMING_NS)
            wanted += switching.time_on(process.id, "locks", process.start_ns, until)
        return min(1.0, armed.total() / max(wanted, 1)) if armed else None

    @cached_property
    def allocations(self) -> list[tuple[Label, int, int]]:
        """Each allocating line, with its allocations under a lock and all that were watched."""
        locked, watched = locked_allocations(self._heap, lambda site: site.caller)
        return [(caller, count, watched[caller]) for caller, count in locked.most_common()]

    @property
    def under_lock_share(self) -> float:
        return sum(row[1] for row in self.allocations) / sum(row[2] for row in self.allocations)

    @property
    def oldest_ongoing_ns(self) -> int:
        waits = (wait for fact in self._facts for wait in fact.ongoing if wait.for_lock)
        return max([0, *(wait.length_ns(self._recording.duration_ns) for wait in waits)])

    def summary(self) -> LockSummary:
        waited, held = map(self._profile_time, self.profiles)
        lines = [
            LockedAllocations(*caller.source, watched=of, under_lock=n, under_lock_share=n / of)
            for caller, n, of in self.allocations[:_MOST_LINES]
        ]
        held = None if self.coverage is None else held
        return LockSummary(waited, held, self._longest_wait(), self.coverage, lines or None)


def locked_allocations(
    heap: Heap, key: Callable[[AllocationSite], K]
) -> tuple[Counter[K], Counter[K]]:
    """Counts by `key` the allocations that were made under a lock, and all that were watched."""
    locked, watched = Counter[K](), Counter[K]()
    if "lock_held" in heap.recording.run.profiles and heap.collected:
        under, seen = (_by_site(heap, profile) for profile in ("alloc_locked", "alloc_watched"))
        for site, count in (+seen).items():
            locked[key(site)] += min(under[site], count)
            watched[key(site)] += count
    return locked, watched


def _by_site(heap: Heap, profile: str) -> Counter[AllocationSite]:
    sums = Counter[AllocationSite]()
    for (_, stack), blocks in heap.weights(profile).items():
        if stack in heap.sites:
            sums[heap.sites[stack]] += blocks
    return sums
