"""Gives each allocation site the verdict of the probes. Snapshots overrule it: see `memory`."""

import math
from collections import Counter, defaultdict
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ebpfprof.analysis.heap import rules
from ebpfprof.analysis.heap.accuracy import factors, is_windowed
from ebpfprof.analysis.heap.rules import Growth, Judgement, Levels, Verdict
from ebpfprof.analysis.heap.sites import AllocationSite
from ebpfprof.analysis.heap.usage import Heap, ProcessStack, Usage
from ebpfprof.common import text
from ebpfprof.common.units import SECOND
from ebpfprof.recording.heap_facts import (
    HORIZON_NS,
    SETTLING_SLICES,
    SLICES,
    Details,
    Summary,
    Survivors,
)
from ebpfprof.recording.labels import Label, Source
from ebpfprof.recording.model import Process

_MOST_VERDICTS = 200
_NO_SURVIVORS = Survivors(0, [0] * SLICES, [0] * SLICES, 0, 0, 0, True)
_SURVIVORS_LUCK = 3
"""A rate may be this many times too low, since it can rest on a handful of blocks."""
_WITHIN_OVERHEAD = 1.25
"""An allocator's headers and rounding make the heap grow by about this much for each byte."""


class Holding(NamedTuple):
    """What snapshots say of a leak's objects."""

    held_by: str | None = None
    type: str | None = None
    managed: bool = False
    reachable: bool | None = None
    stored_in: tuple[Label, ...] = ()
    """The stack that puts them into their holder, innermost first."""
    candidates: tuple[Label, ...] = ()
    """Lines that may have allocated them, where none is proven."""


class Leak(NamedTuple):
    process: Process
    site: AllocationSite | None
    """The site of the stack with the best evidence."""
    judgement: Judgement
    usage: Usage
    """Its live blocks are those when it was last watched."""
    holding: Holding | None = None
    """None if the verdict rests on the probes alone."""


class LeakVerdict(Source, kw_only=True):
    """A `Leak` as JSON."""

    verdict: Verdict
    heap: str
    type: str | None
    held_by: str | None
    reachable: bool | None
    module: str | None
    pid: int
    bytes_per_second: float | None
    least_bytes_per_second: float | None
    live_bytes: int
    evidence: str
    method: str | None
    wrappers: list[str]
    callers: list[str]
    stored_in: list[str]
    candidates: list[str]


def verdicts(found: list[Leak]) -> list[LeakVerdict]:
    return list(map(_verdict, found[:_MOST_VERDICTS]))


def _verdict(leak: Leak) -> LeakVerdict:
    site, judgement, holding = leak.site, leak.judgement, leak.holding or Holding()
    return LeakVerdict(
        *(site.caller.source if site else ()),
        verdict=judgement.verdict,
        heap="managed" if holding.managed else "native",
        type=holding.type,
        held_by=holding.held_by,
        reachable=holding.reachable,
        module=site.caller.module if site else None,
        pid=leak.process.pid,
        bytes_per_second=judgement.bytes_per_second,
        least_bytes_per_second=judgement.least_bytes_per_second,
        live_bytes=leak.usage.live_bytes,
        evidence=judgement.evidence,
        method=(site.method or None) if site else None,
        wrappers=list(site.wrappers) if site else [],
        callers=[label.location for label in site.above] if site else [],
        stored_in=[label.location for label in holding.stored_in],
        candidates=[label.location for label in holding.candidates],
    )


def leaks(heap: Heap) -> list[Leak]:
    """Worst first."""
    stacks: defaultdict[int, list[int]] = defaultdict(list)
    for process, stack in heap.usage:
        if process in heap.summaries and process in heap.recording.processes:
            stacks[process].append(stack)
    found: dict[tuple[int, Label | None], Leak] = {}
    for process, own in sorted(stacks.items()):
        for leak in _ProcessJudge(heap, process).leaks(own):
            key = heap.recording.lineage.latest(process), leak.site and leak.site.caller
            found[key] = _across_runs(found[key], leak) if key in found else leak
    return sorted(found.values(), key=rank)


def rank(leak: Leak) -> tuple[float, ...]:
    verdict, rate = list(Verdict).index(leak.judgement.verdict), leak.judgement.bytes_per_second
    return verdict, -(rate or 0), -leak.usage.live_bytes, -leak.usage.alloc_bytes


def _across_runs(earlier: Leak, later: Leak) -> Leak:
    """A daemon's run begins its evidence afresh. Until that tells, the last verdict stands."""
    judged = earlier if later.judgement.verdict == Verdict.INCONCLUSIVE else later
    return Leak(later.process, judged.site, judged.judgement, earlier.usage.plus(later.usage))


def growth(heap: Heap) -> float:
    """Bytes a second by which the probed processes' memory grew steadily, whoever took it."""
    last = {heap.recording.lineage.latest(process): process for process in sorted(heap.summaries)}
    return sum(_ProcessJudge(heap, process).growth_rate for process in last.values())


class _ProcessJudge:
    """Gathers the evidence of one process, and gives each of its sites a verdict."""

    def __init__(self, heap: Heap, process: int) -> None:
        self._heap, self._process = heap, process
        self._summary = summary = heap.summaries[process]
        self._details = details = heap.details.get(process, Details())
        since, end = summary.continuous_since_ns, summary.end_ns
        self._start, self._end = details.evidence_start_ns, details.evidence_end_ns
        self._armed = since is not None and end - since >= min(rules.SHORTEST_NS, self._span)
        if since is not None and self._armed:
            self._start, self._end = max(since, end - HORIZON_NS), end
        self._judged_from = self._start + self._span * rules.FIRST_JUDGED_SLICE // SLICES

        self._samples: Counter[int] = Counter()
        self._freed_late: Counter[int] = Counter()
        for index, _, samples, _ in details.sizes:
            self._samples[details.stacks[index]] += samples
        late = (self._span * SETTLING_SLICES // SLICES).bit_length()
        for index, bucket, _, blocks in details.lifetimes:
            self._freed_late[details.stacks[index]] += blocks if bucket >= late else 0
        self._survivors: defaultdict[int, list[Survivors]] = defaultdict(list)
        for survivors in details.survivors:
            self._survivors[details.stacks[survivors.stack]].append(survivors)
        self._least, self._most = _range_of_rates(summary)

    def leaks(self, stacks: list[int]) -> list[Leak]:
        heap, by_caller = self._heap, defaultdict[Label, list[int]](list)
        for stack in stacks:
            if heap.sites[stack].caller.is_code:
                by_caller[heap.sites[stack].caller].append(stack)
        found = []
        for own in by_caller.values():
            usages = {stack: heap.usage[self._process, stack].as_last_seen() for stack in own}
            own.sort(key=lambda stack: (-usages[stack].live_bytes, -usages[stack].alloc_bytes))
            judgement, example = self._judge(own), own[0]
            # One path to a much-used line may leak while the others hide it.
            if judgement.verdict != Verdict.GROWING and len(own) > 1:
                for stack in (stack for stack in own if usages[stack].live):
                    if (alone := self._judge([stack])).verdict == Verdict.GROWING:
                        judgement, example = alone, stack
                        break
            usage = Usage(*map(sum, zip(*usages.values(), strict=True)))
            process = heap.recording.processes[self._process]
            found.append(Leak(process, heap.sites[example], judgement, usage))
        return self._with_scaled_rates(found)

    @property
    def _span(self) -> int:
        return max(self._end - self._start, 0)

    def _judge(self, stacks: list[int]) -> Judgement:
        if self._summary.lost_frees or self._summary.missed_ns:
            return Judgement(Verdict.INCONCLUSIVE, "some frees could not be counted")
        if self._span < rules.SHORTEST_NS:
            short = f"watched for only {text.duration(self._span)}; a verdict takes 10 s or more"
            return Judgement(Verdict.INCONCLUSIVE, short)
        samples = sum(self._samples[stack] for stack in stacks)
        if not self._armed:
            merged = _merged([found for stack in stacks for found in self._survivors[stack]])
            return rules.judge_survivors(
                merged, samples, self._span, self._growth, self._details.armed_ns
            )
        blocks, sizes = (
            [sum(level.get((self._process, stack), 0) for stack in stacks) for level in series]
            for series in self._series
        )
        allocs = sum(self._heap.usage[self._process, stack].allocs for stack in stacks)
        late = sum(self._freed_late[stack] for stack in stacks)
        levels = Levels(blocks, sizes, max(allocs / max(samples, 1), 1), late)
        first, *_, last = self._steps
        return rules.judge_levels(levels, samples, last - first, self._growth)

    @cached_property
    def _steps(self) -> list[int]:
        """Levels change once a second, so the steps are whole seconds, and between two changes."""
        last = self._end // SECOND * SECOND - SECOND // 2
        step = max(round((last - self._judged_from) / rules.STEPS / SECOND), 1) * SECOND
        return [last - step * back for back in range(rules.STEPS, -1, -1)]

    @cached_property
    def _series(self) -> list[list[dict[ProcessStack, int]]]:
        profiles = "inuse_objects", "inuse_space"
        return [[self._heap.weights(profile, time) for time in self._steps] for profile in profiles]

    @property
    def growth_rate(self) -> float:
        """Blocks that are never written make only the mapped size grow."""
        return self._steady_rate("heap_bytes") or self._steady_rate("heap_mapped_bytes")

    @cached_property
    def _growth(self) -> Growth:
        times, blocks = self._heap.recording.readings("heap_net_blocks", self._process)
        ends = np.interp([self._steps[0], self._steps[-1]], times, blocks) if len(times) else [0, 0]
        return Growth(self.growth_rate, ends[1] - ends[0], self._least)

    def _steady_rate(self, reading: str) -> float:
        times, sizes = self._heap.recording.readings(reading, self._process)
        judged = (times >= self._judged_from) & (times <= self._end + SECOND)
        return rules.steady_growth(times[judged], sizes[judged])

    def _with_scaled_rates(self, found: list[Leak]) -> list[Leak]:
        """Where windows give only shares, the heap's measured growth is divided by them."""
        whole = sum(leak.judgement.bytes_per_second or 0 for leak in found)
        if self._armed or not whole or not is_windowed(self._summary):
            return found
        # A cache that was still filling for part of the time has its share of the growth too. One
        # that evicts has none: it seems to grow when full, as the blocks that it frees are older
        # than the probes.
        staying = sum(
            rules.staying_rate(survivors, self._span)
            for survivors in self._details.survivors
            if not survivors.recycled and survivors.freed_late <= sum(survivors.intact) / 10
        )
        measured = self._growth.bytes_per_second
        factor = max(measured / max(staying, whole), min(1, measured / whole))
        factor = min(factor, self._most)
        return [
            leak._replace(judgement=_scaled(leak.judgement, factor, self._least)) for leak in found
        ]


def _range_of_rates(summary: Summary) -> tuple[float, float]:
    """The least and the most that a rate can be, in proportion to what the windows give."""
    if not summary.margins:
        return 1, math.inf
    lows, highs = zip(*map(factors, summary.margins.values()), strict=True)
    return min(lows), _SURVIVORS_LUCK * max(highs)


def _scaled(judgement: Judgement, factor: float, least: float) -> Judgement:
    """Other growth cannot be told from the leak's, so the windows' own, lower figure is kept."""
    if not (seen := judgement.bytes_per_second):
        return judgement
    if factor <= _WITHIN_OVERHEAD * least:
        return judgement._replace(bytes_per_second=seen * factor)
    evidence = (
        f"{judgement.evidence}; windows saw {text.size(seen * least)}/s or more, and the rest is "
        "its share of the process's growth, which is too much if other memory grows"
    )
    return judgement._replace(
        evidence=evidence, bytes_per_second=seen * factor, least_bytes_per_second=seen * least
    )


def _merged(parts: list[Survivors]) -> Survivors:
    parts = [_NO_SURVIVORS, *parts]
    return Survivors(
        0,
        [sum(counts) for counts in zip(*(part.intact for part in parts), strict=True)],
        [sum(sizes) for sizes in zip(*(part.intact_bytes for part in parts), strict=True)],
        sum(part.freed_late for part in parts),
        sum(part.came_back for part in parts),
        sum(part.came_back_late for part in parts),
        all(part.verifiable for part in parts),
        sum(part.alike for part in parts),
        sum(part.indistinct_late for part in parts),
    )
