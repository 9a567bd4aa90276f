"""How many of each site's allocations were made with a lock held."""

from collections import Counter
from typing import NamedTuple

from ebpfprof.analysis.heap.sites import Site
from ebpfprof.analysis.heap.usage import Heap


class Locked(NamedTuple):
    site: Site
    watched: int
    """The allocations that were seen while the lock probes stayed armed."""
    locked: int


def locked_allocations(heap: Heap) -> list[Locked]:
    if "lock_held" not in heap.recording.run.profiles or not heap.collected:
        return []
    watched, locked = Counter[Site](), Counter[Site]()
    for profile, sums in (("alloc_watched", watched), ("alloc_locked", locked)):
        for (_, stack), blocks in heap.weights(profile).items():
            if stack in heap.sites:
                sums[heap.sites[stack]] += blocks
    return [
        Locked(site, count, min(locked[site], count))
        for site, count in watched.items()
        if count > 0
    ]
