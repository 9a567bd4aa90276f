"""Finds what to watch for a growing holder, and which of the objects seen being made it has kept.

A runtime takes part through `Watchable`, which `watchable(target, module, heap)` in its module
`watch` returns for its own heap.

A free slot is soon reused, so an address alone proves nothing. An object counts only if
it was seen entering the container while all births were watched, and that entry is still there.
A lost object counts only if it still has the contents that it had while all births were watched.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.common.runtimes import all_runtimes
from ebpfprof.common.snapshots import LOST, NO_HOLDER, Fate
from ebpfprof.common.watchpoints import (
    CONTENT_WORDS,
    Answer,
    Births,
    Container,
    Inquiry,
    Tag,
    Tail,
    Watchpoint,
)
from ebpfprof.worker.snapshot.census import Census
from ebpfprof.worker.snapshot.memory import Memory
from ebpfprof.worker.snapshot.objects import NOWHERE
from ebpfprof.worker.snapshot.readers import isolated
from ebpfprof.worker.snapshot.target import Target

_CONTAINER_DEPTH = 3
_MOST_NEIGHBORS = 64
_PART_DEPTH = 8
_MOST_EXAMPLES = 16
_MOST_ENTRIES = 1 << 18
_STRING_HASH = 24
_SETTLING_HITS = 8
"""A slot that is free when a window ends may become a part of an entry's object right after."""


class Watchable(Protocol):
    def container(self, address: int) -> Container | None:
        """None unless this is one of the runtime's containers."""

    def tables(self, tail: Tail) -> Iterable[tuple[int, int]]:
        """Each of a container's tables and its count, the newest first."""

    def watchpoints(self, examples: list[int]) -> list[Watchpoint]:
        """For objects like these, which have one type and one size."""


@runtime_checkable
class Counted(Protocol):
    """A `Watchable` whose objects have reference counts, and so can be lost."""

    def header_bytes(self, address: int) -> int:
        """How much of an object's start the collector may change, even if the object is lost."""


class _Entry(NamedTuple):
    tag: int
    value: int


def answer(target: Target, census: Census, inquiries: list[Inquiry]) -> list[Answer | None]:
    findings: list[Answer | None] = [None] * len(inquiries)
    with isolated(target, "The lines that allocate were not looked for"):
        for runtime in _runtimes(target, census) if inquiries else ():
            for number, inquiry in enumerate(inquiries):
                search = _Search(target.memory, census, runtime, inquiry)
                findings[number] = findings[number] or search.finding()
    return findings


def only_table(memory: Memory, tail: Tail) -> tuple[int, int]:
    """The table that new entries go to, and its count."""
    table = memory.word(tail.table)
    return table, memory.word(tail.count + table * tail.count_in_table)


def _runtimes(target: Target, census: Census) -> Iterator[Watchable]:
    for name, runtime in all_runtimes().items():
        module = next((each for each in target.modules if name in each.binary.runtimes), None)
        if module and (part := runtime.part("watch")):
            yield from filter(
                None, (part.watchable(target, module, h) for h in census.objects.heaps)
            )


class _Search:
    def __init__(
        self, memory: Memory, census: Census, runtime: Watchable, inquiry: Inquiry
    ) -> None:
        self._memory, self._runtime, self._inquiry = memory, runtime, inquiry
        self._objects, self._tree = census.objects, census.tree
        self._parents = census.forest.parents
        self._is_wanted = np.array([each.name == inquiry.type for each in self._objects.type_table])

    def finding(self) -> Answer | None:
        if self._inquiry.path == LOST:
            return self._of_lost()
        paths = {self._tree.holders[number].path: number for number in self._tree.entries}
        holder = paths.get(self._inquiry.path)
        if holder is None or (container := self._container(holder)) is None:
            return None
        runs = self._inquiry.births
        if container.tail is None:
            return Answer(container, [], [[] for _ in runs])
        examples = self._examples(holder)
        watchpoints = self._runtime.watchpoints(examples) if examples else []
        entries = self._entries(container.tail)
        return Answer(container, watchpoints, [self._kept(run, entries) for run in runs])

    def _of_lost(self) -> Answer | None:
        if not isinstance(runtime := self._runtime, Counted):
            return None
        lost = (n for n, each in enumerate(self._tree.holders) if each.fate == Fate.LOST)
        if (holder := next(lost, None)) is None or not (examples := self._examples(holder)):
            return None
        kept = [list(self._still_lost(runtime, run, holder)) for run in self._inquiry.births]
        count = self._is_wanted[self._objects.types[self._tree.of_objects == holder]].sum()
        return Answer(None, self._runtime.watchpoints(examples), kept, int(count))

    def _still_lost(self, runtime: Counted, run: Births, holder: int) -> Iterator[int]:
        if run.contents is None:
            return
        objects, order = self._objects, run.born.argsort()
        places = dict(zip(objects.find(run.addresses[order]).tolist(), order.tolist(), strict=True))
        places.pop(NOWHERE, None)
        for index, place in places.items():
            if self._tree.of_objects[index] != holder or not self._is_wanted[objects.types[index]]:
                continue
            block, address = int(objects.addresses[index]), int(run.addresses[place])
            first = max(block + runtime.header_bytes(block) - address, 0) // 8
            end = min((block + int(objects.sizes[index]) - address) // 8, CONTENT_WORDS)
            now = self._memory.array(address, end, np.int64)[first:]
            then = run.contents.reshape(-1, CONTENT_WORDS)[place, first:end]
            if now.any() and np.array_equal(now, then):
                yield int(run.born[place])

    def _container(self, holder: int) -> Container | None:
        """The holder's own object may only wrap it, as a cached function does."""
        level, found = np.array([self._tree.entries[holder]]), list[Container]()
        for _ in range(_CONTAINER_DEPTH):
            managed = (n for n in level.tolist() if self._objects.heap_of(n).managed)
            addresses = (int(self._objects.addresses[index]) for index in managed)
            found += filter(None, map(self._runtime.container, addresses))
            if any(each.length > _MOST_NEIGHBORS for each in found):
                break
            level = np.flatnonzero(np.isin(self._parents, level, kind="table"))
            level = level[self._tree.of_objects[level] == holder]
            if not 0 < len(level) <= _MOST_NEIGHBORS:
                break
        return max(found, key=lambda each: each.length, default=None)

    def _examples(self, holder: int) -> list[int]:
        """Objects of the wanted type, of the size that takes up the most."""
        within = np.zeros(len(self._tree.holders), np.bool_)
        for number, each in enumerate(self._tree.holders):
            within[number] = number == holder or (each.parent != NO_HOLDER and within[each.parent])
        own = np.flatnonzero(within[self._tree.of_objects] & self._is_wanted[self._objects.types])
        if not len(own):
            return []
        sizes, counts = np.unique(self._objects.sizes[own], return_counts=True)
        own = own[self._objects.sizes[own] == sizes[(sizes * counts).argmax()]]
        examples: list[int] = self._objects.addresses[own[:: -len(own) // _MOST_EXAMPLES]].tolist()
        return examples

    def _entries(self, tail: Tail) -> set[_Entry]:
        """Those of the container's newest entries whose values the inquiry names."""
        wanted = np.concatenate([np.zeros(0, np.int64), *(r.values for r in self._inquiry.births)])
        found: set[_Entry] = set()
        room = _MOST_ENTRIES if len(wanted) else 0
        for table, count in self._runtime.tables(tail):
            if (taken := min(count, room)) <= 0:
                break
            room, start = room - taken, table + tail.first + (count - taken) * tail.stride
            rows = self._memory.array(start, taken * tail.stride // 8, np.int64).reshape(taken, -1)
            own = np.flatnonzero(np.isin(rows[:, tail.value // 8], wanted))
            tags: I64 = count - taken + 1 + own if tail.tag == Tag.COUNT else rows[own, 0]
            if tail.tag == Tag.STRING_HASH:
                tags = self._memory.gather(tags + _STRING_HASH)
            found.update(map(_Entry, tags.tolist(), rows[own, tail.value // 8].tolist()))
        return found

    def _kept(self, run: Births, entries: set[_Entry]) -> list[int]:
        objects, entered = self._objects, dict[int, int]()
        stays = [
            each in entries for each in zip(run.tags.tolist(), run.values.tolist(), strict=True)
        ]
        if not any(stays):
            return []
        for column in (run.keys, run.values):
            found = objects.find(column[stays]).tolist()
            entered.update(zip(found, run.entered[stays].tolist(), strict=True))
        # A block and the object in it have different addresses. The later birth counts.
        order = run.born.argsort()
        indexes = objects.find(run.addresses[order]).tolist()
        births = dict(zip(indexes, run.born[order].tolist(), strict=True))
        births.pop(NOWHERE, None)
        wanted = (each for each in births.items() if self._is_wanted[objects.types[each[0]]])
        return [born for index, born in wanted if born < self._entry_hit(index, entered, run.hits)]

    def _entry_hit(self, index: int, entered: dict[int, int], hits: int) -> int:
        """When the object was seen in the container, itself or as a part of another; else 0."""
        for depth in range(_PART_DEPTH):
            if (hit := entered.get(index)) is not None:
                return hit if not depth or hit + _SETTLING_HITS <= hits else 0
            if (index := int(self._parents[index])) < 0:
                break
        return 0
