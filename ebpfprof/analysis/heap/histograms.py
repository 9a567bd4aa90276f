"""The sizes and lifetimes of each site's blocks."""

from collections import Counter, defaultdict
from typing import NamedTuple

from ebpfprof.analysis.heap.usage import Heap
from ebpfprof.recording.labels import Label


class Bucket(NamedTuple):
    below: int
    """Its values are less than this, and at least half of it."""
    blocks: int


class Histograms(NamedTuple):
    sizes: list[Bucket]
    lifetimes: list[Bucket]
    """In nanoseconds, of the blocks whose free was seen."""


def histograms(heap: Heap) -> dict[tuple[int, Label], Histograms]:
    """By `Heap.site_key`."""
    counts: defaultdict[tuple[int, Label], list[Counter[int]]]
    counts = defaultdict(lambda: [Counter(), Counter()])
    for process, details in heap.details.items():
        for which, rows in enumerate((details.sizes, details.lifetimes)):
            for index, bits, _, blocks in rows:
                counts[heap.site_key(process, details.stacks[index])][which][bits] += blocks
    return {
        key: Histograms(*([Bucket(1 << b, n) for b, n in sorted(c.items())] for c in pair))
        for key, pair in counts.items()
    }


def median(buckets: list[Bucket]) -> int | None:
    """The limit of the bucket that holds it."""
    left = sum(bucket.blocks for bucket in buckets) / 2
    for bucket in buckets:
        if (left := left - bucket.blocks) <= 0:
            return bucket.below
    return None
