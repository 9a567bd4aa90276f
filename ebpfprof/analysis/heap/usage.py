"""A recording's heap profiles and facts, by process and allocation site."""

from collections import Counter, defaultdict
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ebpfprof.analysis.heap.accuracy import Accuracy, Allocated, accuracy, is_windowed
from ebpfprof.analysis.heap.shares import rough_shares
from ebpfprof.analysis.heap.sites import AllocationSite, sites_of
from ebpfprof.analysis.overhead import overhead
from ebpfprof.common import text
from ebpfprof.recording import query
from ebpfprof.recording.array_ops import distinct, sum_by
from ebpfprof.recording.fact_table import F
from ebpfprof.recording.heap_facts import Details, Summary
from ebpfprof.recording.labels import Label
from ebpfprof.recording.model import LEFT_PROFILES
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection

ProcessStack = tuple[int, int]
"""A process id and a stack."""

_PROFILES = ("alloc_objects", "alloc_space", "inuse_objects", "inuse_space")
_LEFT = LEFT_PROFILES["inuse_objects"], LEFT_PROFILES["inuse_space"]


class Usage(NamedTuple):
    """A free is credited to the stack that allocated the block."""

    allocs: int = 0
    alloc_bytes: int = 0
    live: int = 0
    live_bytes: int = 0
    left: int = 0
    """Blocks that were live when their process exited, its probes went off or its run ended."""
    left_bytes: int = 0

    @property
    def frees(self) -> int:
        return max(self.allocs - self.live - self.left, 0)

    @property
    def freed_bytes(self) -> int:
        return max(self.alloc_bytes - self.live_bytes - self.left_bytes, 0)

    def as_last_seen(self) -> "Usage":
        """With the blocks that were left counted as live."""
        live = self.live + self.left, self.live_bytes + self.left_bytes
        return Usage(self.allocs, self.alloc_bytes, *live)

    def plus(self, other: "Usage") -> "Usage":
        return Usage(*(a + b for a, b in zip(self, other, strict=True)))


class Heap:
    def __init__(self, recording: Recording, pids: tuple[int, ...] = ()) -> None:
        """With `pids`, of those processes alone."""
        self.recording, self._pids = recording, pids
        self.summaries = self._facts(Summary)
        self._weights: dict[Selection, dict[ProcessStack, int]] = {}

    @property
    def collected(self) -> bool:
        return "alloc_space" in self.recording.run.profiles

    @cached_property
    def details(self) -> dict[int, Details]:
        return self._facts(Details)

    @cached_property
    def usage(self) -> dict[ProcessStack, Usage]:
        """Live blocks are those at the end of the recording."""
        columns = [self.weights(profile) for profile in (*_PROFILES, *_LEFT)]
        places = {place for column in columns for place in column}
        return {place: Usage(*(column.get(place, 0) for column in columns)) for place in places}

    @cached_property
    def total(self) -> Usage:
        return Usage(*map(sum, zip(*self.usage.values(), strict=True)))

    @cached_property
    def sites(self) -> dict[int, AllocationSite]:
        listed = [stack for details in self.details.values() for stack in details.stacks]
        return sites_of(self.recording, [*listed, *(stack for _, stack in self.usage)])

    @cached_property
    def main(self) -> Summary:
        """The summary of the process that allocated most."""
        process = max(self.summaries, key=lambda p: self._by_process[p].alloc_bytes, default=0)
        asked = "exact" if self.recording.run.settings.get("heap") == "exact" else "sampled"
        return self.summaries.get(process) or Summary(mode=asked)

    @property
    def mode(self) -> str:
        """`windowed` if any process that allocated was, else the mode of the main one."""
        if not self.collected:
            return "off"
        if any(map(is_windowed, self.summaries.values())):
            return "windowed"
        return self.main.mode

    @property
    def description(self) -> str:
        return f"heap: {self.main.allocator_title}, {self.mode}"

    @cached_property
    def accuracy(self) -> Accuracy:
        of, summaries = self._by_process, self.summaries.items()
        processes = [Allocated(s, of[p].alloc_bytes, of[p].allocs) for p, s in summaries]
        found = accuracy(processes, exact=self.mode == "exact")
        if found.bytes is None:
            return found
        rows = query.totals(self.recording, Selection("alloc_space", self._pids))
        by_thread, by_group = Counter[tuple[int, Label]](), Counter[tuple[int, Label]]()
        for thread, stack, size in np.stack([rows.threads, rows.stacks, rows.weights]).T.tolist():
            by_thread[thread, self.sites[stack].caller] += size
        cut_off = Counter[Label]()
        for details in self.details.values():
            for index, size in details.cut_off:
                cut_off[self.sites[details.stacks[index]].caller] += size
            for index, group, size in details.groups:
                by_group[group, self.sites[details.stacks[index]].caller] += size
        rough = rough_shares(by_thread, by_group, found.bytes.low, found.bytes.high, cut_off)
        return found._replace(rough_shares=rough)

    @cached_property
    def _by_process(self) -> dict[int, Usage]:
        sums = defaultdict[int, Usage](Usage)
        for (process, _), usage in self.usage.items():
            sums[process] = sums[process].plus(usage)
        return sums

    def weights(self, profile: str, end_ns: int | None = None) -> dict[ProcessStack, int]:
        if (selection := Selection(profile, self._pids, end_ns=end_ns)) in self._weights:
            return self._weights[selection]
        rows = query.totals(self.recording, selection)
        threads, of_row = distinct(rows.threads)
        owners = np.array([self.recording.thread(t).process for t in threads.tolist()], np.int64)
        keys, places = distinct(owners[of_row] << 32 | rows.stacks)
        sums = sum_by(places, rows.weights, len(keys)).tolist()
        pairs = (divmod(key, 1 << 32) for key in keys.tolist())
        return self._weights.setdefault(selection, dict(zip(pairs, sums, strict=True)))

    def _facts(self, fact_type: type[F]) -> dict[int, F]:
        """By process id."""
        facts = self.recording.facts(fact_type).items()
        found = {int(key): fact for key, fact in facts if key.isdecimal()}
        chosen = {p.id for p in self.recording.processes.values() if p.pid in self._pids}
        return {p: fact for p, fact in found.items() if p in chosen or not self._pids}


def provenance(recording: Recording, selection: Selection) -> list[str]:
    """What an export of a heap profile must say about how its processes were measured."""
    heap = Heap(recording, selection.pids)
    if selection.profile not in _PROFILES or not heap.summaries:
        return []
    phrases = [heap.description]
    if (paid := overhead(recording, "heap")) is not None:
        phrases.append(f"overhead {text.percent(paid)}")
    if caveat := heap.accuracy.caveat:
        phrases.append(f"amounts are {caveat}")
    return phrases
