"""Takes one snapshot: reads the heaps, finds who holds each object, and adds it all up."""

import bisect
import itertools
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from ebpfprof.common.arrays import I32, I64, Bools
from ebpfprof.common.snapshots import LOST, NO_HOLDER, Fate, HeapTotals, Parts, Snapshot
from ebpfprof.worker.jobs.snapshot import Placed
from ebpfprof.worker.snapshot.forest import Forest
from ebpfprof.worker.snapshot.heap import Heap, Rank, Roots
from ebpfprof.worker.snapshot.holders import LARGE_OBJECT, HolderTree, Root
from ebpfprof.worker.snapshot.live import Live
from ebpfprof.worker.snapshot.objects import NOWHERE, Objects, slices, union
from ebpfprof.worker.snapshot.pointers import Graph, GraphBuilder, search_roots
from ebpfprof.worker.snapshot.readers import read_heaps
from ebpfprof.worker.snapshot.strays import holders_of
from ebpfprof.worker.snapshot.target import Target

_UNHELD = {Fate.LOST: LOST, Fate.GARBAGE: "garbage", Fate.UNKNOWN: "no known holder"}
_MOST_DANGLING_ROOTS = 1024


class Census:
    def __init__(self, target: Target) -> None:
        self._target = target
        began = time.monotonic_ns()
        heaps, failed = read_heaps(target)
        self.read_at_ns = (began + time.monotonic_ns()) // 2
        self._resident, unread, _ = target.memory.residency
        if unread.size:
            target.problems.append("Some memory is in swap or in a vast mapping, and was not read.")
        self._searched_all = not (failed or unread.size or any(heap.moves for heap in heaps))
        self.objects = Objects(heaps)
        self._groups = [group for heap in heaps for group in heap.roots]
        self._groups += search_roots(target, self.objects)
        counts = (int(np.max(group.numbers, initial=0)) + 1 for group in self._groups)
        self._first_roots = [0, *itertools.accumulate(counts)]
        self._managed = self.objects.by_type([heap.managed for heap in heaps])

        builder = GraphBuilder(target, self.objects)
        builder.add_edges()
        live = Live(target, self.objects)
        pointed = [self._pointed_to(group, live) for group in self._groups]
        graph = builder.finish()
        self.forest = forest = Forest(graph)
        self._grow(forest, pointed)
        self._place_unreached(forest, graph)
        del graph
        forest.finish()
        self.tree = HolderTree(self.objects, forest, self._root)
        self.tree.add_up(self._resident)

    def snapshot(self, rss: Parts) -> Snapshot:
        """`rss` has all anonymous memory under `other`."""
        objects, holders = self.objects, self.tree.holders.copy()
        for heap in objects.heaps:
            first = len(holders)
            holders += [
                each if each.parent == NO_HOLDER else replace(each, parent=first + each.parent)
                for each in heap.holders
            ]
        garbage = self._with_fate(Fate.GARBAGE)
        heaps = [self._totals(number, heap, garbage) for number, heap in enumerate(objects.heaps)]
        stacks = (self._target.stacks - union(objects.spans)) & self._resident
        parts = split(rss, heaps, stacks.size)
        total, problems = rss.files + rss.shared + rss.other, self._target.problems
        return Snapshot(total, parts, heaps, holders, self.tree.types, self._lost(), problems)

    def place(self, addresses: I64, sizes: I64, snapshot: Snapshot) -> list[Placed | None]:
        """Blocks with a size that lie in no heap get holders too, which join the snapshot's."""
        objects, placed = self.objects, list[Placed | None]()
        for index in objects.find(addresses).tolist():
            if index == NOWHERE:
                placed.append(None)
            else:
                holder, kind = int(self.tree.of_objects[index]), int(objects.types[index])
                placed.append(
                    Placed(holder, objects.type_table[kind].name, int(objects.sizes[index]))
                )
        strays = np.flatnonzero((sizes > 0) & ~union(objects.spans).holds(addresses))
        if len(strays) and self._searched_all and not self._managed.any():
            numbers: dict[str, int] = {}
            found = holders_of(self._target, addresses[strays], sizes[strays])
            for stray, each in zip(strays.tolist(), found, strict=True):
                if each.path not in numbers:
                    numbers[each.path] = len(snapshot.holders)
                    snapshot.holders.append(each)
                placed[stray] = Placed(numbers[each.path], None, int(sizes[stray]))
        return placed

    def _pointed_to(self, group: Roots, live: Live) -> tuple[I64, I32]:
        """The numbers of the roots, in order, and their objects."""
        numbers, pointers = np.asarray(group.numbers, np.int64), np.asarray(group.objects, np.int64)
        found = self.objects.find(pointers)
        dangling = np.flatnonzero(found == NOWHERE)
        dangling = dangling[live.may_be_new(pointers[dangling])][:_MOST_DANGLING_ROOTS]
        beyond = [live.follow(pointer) for pointer in pointers[dangling].tolist()]
        numbers = np.append(numbers, numbers[dangling].repeat(list(map(len, beyond))))
        found = np.append(found, np.fromiter(itertools.chain(*beyond), np.int32))
        order = np.flatnonzero(found != NOWHERE)
        order = order[numbers[order].argsort(kind="stable")]
        return numbers[order], found[order]

    def _grow(self, forest: Forest, pointed: list[tuple[I64, I32]]) -> None:
        for heap in self.objects.heaps:
            deferred = self.objects.find(heap.deferred)
            forest.closed[deferred[deferred != NOWHERE]] = True
        turns = defaultdict[tuple[Rank, int], list[tuple[I64, I32]]](list)
        for group, first, (numbers, found) in zip(
            self._groups, self._first_roots, pointed, strict=False
        ):
            turns[group.rank, group.tier].append((first + numbers, found))
        for rank in Rank:
            waiting = forest.open() if rank == Rank.RUNTIME else np.zeros(0, np.int32)
            for turn in sorted(turn for turn in turns if turn[0] == rank):
                forest.grow(*map(np.concatenate, zip(*turns[turn], strict=True)))
            forest.resume(waiting)

    def _place_unreached(self, forest: Forest, graph: Graph) -> None:
        objects = self.objects
        unheld = Fate.LOST if self._searched_all else Fate.UNKNOWN

        def give(fate: Fate, chosen: I64) -> None:
            number = self._first_roots[-1] + list(Fate).index(fate)
            forest.grow(np.full(len(chosen), number, np.int32), chosen.astype(np.int32))

        for number, heap in enumerate(objects.heaps):
            if type(heap).leaked is not Heap.leaked:
                own = np.flatnonzero(
                    forest.unreached & (objects.heap_of_type == number)[objects.types]
                )
                pointers = np.zeros(len(objects), np.int32)
                np.add.at(pointers, graph.targets, np.int32(1))
                give(
                    unheld, own[heap.leaked(objects.addresses[own], pointers[own].astype(np.int64))]
                )
        give(Fate.GARBAGE, np.flatnonzero(forest.unreached & self._managed[objects.types]))
        give(unheld, np.flatnonzero(forest.unreached))

    def _root(self, number: int) -> Root:
        group = bisect.bisect_right(self._first_roots, number) - 1
        number -= self._first_roots[group]
        if group < len(self._groups):
            roots = self._groups[group]
            return Root(partial(roots.name, number), internal=roots.rank == Rank.RUNTIME)
        fate = list(Fate)[number]
        return Root(partial(_UNHELD.__getitem__, fate), fate)

    def _with_fate(self, fate: Fate) -> Bools:
        flags = np.array([holder.fate == fate for holder in self.tree.holders])
        chosen: Bools = flags[self.tree.of_objects]
        return chosen

    def _resident_bytes(self, chosen: Bools) -> int:
        """Only of large objects is it checked whether all their pages are there."""
        objects = self.objects
        large = np.flatnonzero(chosen & (objects.sizes >= LARGE_OBJECT))
        starts, sizes = objects.addresses[large], objects.sizes[large].astype(np.int64)
        absent = sizes - self._resident.covered(starts, starts + sizes)
        return int(objects.sizes.sum(where=chosen, dtype=np.int64) - absent.sum())

    def _totals(self, number: int, heap: Heap, garbage: Bools) -> HeapTotals:
        objects = self.objects
        own = (objects.heap_of_type == number)[objects.types]
        owned = (objects.spans[number] & self._resident).size
        tops = [holder for holder in heap.holders if holder.parent == NO_HOLDER]
        given = sum(holder.bytes for holder in tops)
        live = min(owned, self._resident_bytes(own & ~(garbage & heap.managed)))
        live += given - sum(holder.untouched_bytes for holder in tops)
        free = max(owned - live, 0)
        count = len(heap.addresses) + sum(holder.objects for holder in tops)
        size = int(heap.sizes.sum(dtype=np.int64)) + given
        remedy = heap.remedy(free)
        return HeapTotals(heap.name, heap.managed, count, size, live, free, remedy)

    def _lost(self) -> int | None:
        """A block that was made while the memory was read has no holder only in one snapshot."""
        objects, kept = self.objects, self._target.kept
        before = kept.pop(_UNHELD[Fate.LOST], None)
        if not self._searched_all or all(heap.managed for heap in objects.heaps):
            return None
        lost = self._with_fate(Fate.LOST) & ~self._managed[objects.types]
        indexes = np.flatnonzero(lost)
        keys = objects.addresses[indexes] << 12 | objects.sizes[indexes].astype(np.int64) % 4093
        kept[_UNHELD[Fate.LOST]] = keys
        if before is None:
            return None if len(keys) else 0
        for part in slices(len(keys)):
            again = np.append(before, 0)[before.searchsorted(keys[part])] == keys[part]
            lost[indexes[part]] = again
        return self._resident_bytes(lost)


def split(rss: Parts, heaps: Sequence[HeapTotals], stacks: int) -> Parts:
    """Takes what is known out of `other`. The process runs on, so the sum may be too high."""
    known = {"stacks": stacks}
    for figure in ("live", "free"):
        for kind, managed in (("managed", True), ("native", False)):
            own = (heap for heap in heaps if heap.managed == managed)
            known[f"{kind}_{figure}"] = sum(getattr(heap, f"{figure}_bytes") for heap in own)
    left = rss.other
    for name, size in known.items():
        known[name] = min(size, left)
        left -= known[name]
    return replace(rss, **known, other=left)
