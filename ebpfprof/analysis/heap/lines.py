"""The native heap by process and allocating line, with the blocks' sizes and lifetimes."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import msgspec

from ebpfprof.analysis.heap.accuracy import Interval
from ebpfprof.analysis.heap.usage import Heap, Usage
from ebpfprof.analysis.overhead import overhead
from ebpfprof.common.units import SECOND
from ebpfprof.recording.heap_facts import Summary
from ebpfprof.recording.labels import Label, Source

_MOST_SITES = 200


@dataclass
class LineUsage:
    pid: int | None
    caller: Label
    usage: Usage = field(default_factory=Usage)
    sizes: Counter[int] = field(default_factory=Counter)
    """Counts of blocks, by the power of two that their size is below."""
    lifetimes: Counter[int] = field(default_factory=Counter)
    """The same for nanoseconds, of the blocks whose free was seen."""


class Bucket(msgspec.Struct):
    below: int
    """Its values are less than this, and at least half of it."""
    blocks: int


class HeapSite(Source, kw_only=True):
    pid: int | None
    allocs: int
    alloc_bytes: int
    live: int
    live_bytes: int
    left: int
    left_bytes: int
    sizes: list[Bucket]
    lifetimes_ns: list[Bucket]


class ProcessHeap(Summary, kw_only=True):
    pid: int | None


class RoughShare(Source, kw_only=True):
    low: float
    high: float


class HeapEstimate(msgspec.Struct):
    alloc_bytes: Interval
    allocs: Interval
    windows: int
    rough_shares: list[RoughShare]


class HeapMode(msgspec.Struct):
    """All that is said of a heap that was not recorded."""

    allocator: str | None = None
    mode: str = "off"


class HeapSummary(HeapMode, kw_only=True):
    allocator_details: str | None
    lower_bound: bool
    estimate: HeapEstimate | None
    overhead: float | None
    start_s: float
    end_s: float
    samples: int
    allocs: int | None = None
    alloc_bytes: int | None = None
    live: int | None = None
    live_bytes: int | None = None
    left: int | None = None
    left_bytes: int | None = None
    unmeasured_bytes: dict[str, int]
    processes: list[ProcessHeap]
    sites: list[HeapSite]


class HeapLines:
    def __init__(self, heap: Heap) -> None:
        self._heap = heap

    @cached_property
    def ranked(self) -> list[LineUsage]:
        """Most allocated bytes first. A process counts once across a daemon's runs."""
        heap, latest = self._heap, self._heap.recording.lineage.latest
        lines: dict[tuple[int, Label], LineUsage] = {}
        for (process, stack), usage in heap.usage.items():
            key = process, caller = latest(process), heap.sites[stack].caller
            line = lines.setdefault(key, LineUsage(self._pid(process), caller))
            line.usage = line.usage.plus(usage)
        for process, details in heap.details.items():
            owners = [lines.get((latest(process), heap.sites[s].caller)) for s in details.stacks]
            for index, bits, _, blocks in details.sizes:
                if owner := owners[index]:
                    owner.sizes[1 << bits] += blocks
            for index, bits, _, blocks in details.lifetimes:
                if owner := owners[index]:
                    owner.lifetimes[1 << bits] += blocks
        return sorted(lines.values(), key=lambda u: (-u.usage.alloc_bytes, u.caller.location))

    @cached_property
    def bytes_by_caller(self) -> Counter[Label]:
        """A line counts once for all processes, such as the workers of a server."""
        allocated = Counter[Label]()
        for line in self.ranked:
            allocated[line.caller] += line.usage.alloc_bytes
        return allocated

    def summary(self) -> HeapSummary:
        heap, main, accuracy = self._heap, self._heap.main, self._heap.accuracy
        estimate = None
        if accuracy.bytes and accuracy.blocks:
            rough = [RoughShare(*c.source, **r._asdict()) for c, r in accuracy.rough_shares.items()]
            estimate = HeapEstimate(accuracy.bytes, accuracy.blocks, accuracy.windows, rough)
        unmeasured = {c.function: n for c, n in self.bytes_by_caller.items() if not c.is_code}
        return HeapSummary(
            allocator=main.allocator,
            allocator_details=main.allocator_details or main.allocator,
            mode=heap.mode,
            lower_bound=accuracy.lower_bound,
            estimate=estimate,
            overhead=overhead(heap.recording, "heap"),
            start_s=main.start_ns / SECOND,
            end_s=main.end_ns / SECOND,
            samples=sum(summary.samples for summary in heap.summaries.values()),
            **(heap.total._asdict() if heap.summaries else {}),
            unmeasured_bytes=unmeasured,
            processes=[
                ProcessHeap(**msgspec.structs.asdict(summary), pid=self._pid(process))
                for process, summary in heap.summaries.items()
            ],
            sites=list(map(_site, self.ranked[:_MOST_SITES])),
        )

    def _pid(self, process: int) -> int | None:
        known = self._heap.recording.processes.get(process)
        return known.pid if known else None


def _site(line: LineUsage) -> HeapSite:
    sizes, ages = ([Bucket(*b) for b in sorted(h.items())] for h in (line.sizes, line.lifetimes))
    usage = line.usage._asdict()
    return HeapSite(*line.caller.source, pid=line.pid, sizes=sizes, lifetimes_ns=ages, **usage)


def median(histogram: Counter[int]) -> int | None:
    """The upper limit of the bucket that holds the median."""
    left = histogram.total() / 2
    for limit, blocks in sorted(histogram.items()):
        if (left := left - blocks) <= 0:
            return limit
    return None
