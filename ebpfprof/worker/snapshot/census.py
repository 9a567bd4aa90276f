"""Takes one snapshot: reads the heaps, finds who holds each object, and adds it all up."""

import bisect
import itertools
from collections import defaultdict
from functools import partial

import numpy as np
from msgspec.structs import replace

from ebpfprof.common.arrays import I32, I64, Bools
from ebpfprof.common.snapshots import NO_HOLDER, UNHELD, Fate, HeapTotals, Parts, Snapshot
from ebpfprof.worker.jobs.snapshot import Placed
from ebpfprof.worker.snapshot.forest import Forest
from ebpfprof.worker.snapshot.heap import Heap, Rank, Roots
from ebpfprof.worker.snapshot.holders import LARGE_OBJECT, HolderTree, Root
from ebpfprof.worker.snapshot.live import Live
from ebpfprof.worker.snapshot.lost import LostBlocks
from ebpfprof.worker.snapshot.objects import NOWHERE, Objects, union
from ebpfprof.worker.snapshot.outline import heap_totals, split
from ebpfprof.worker.snapshot.pointers import (
    Graph,
    GraphBuilder,
    fixed_spans,
    root_spans,
    unnamed_roots,
)
from ebpfprof.worker.snapshot.readers import Listing, attempt, read_heaps
from ebpfprof.worker.snapshot.recheck import Recheck
from ebpfprof.worker.snapshot.strays import holders_of
from ebpfprof.worker.snapshot.target import Target
from ebpfprof.worker.snapshot.variables import Tier, Variables

_MOST_DANGLING_ROOTS = 1024


class Census:
    def __init__(self, target: Target, listing: Listing | None = None) -> None:
        heaps, failed, _ = listing or read_heaps(target)
        self._target, self._resident = target, target.memory.residency.anonymous
        self._searched_all = not (failed or any(heap.moves for heap in heaps))
        self.objects = Objects(heaps)
        self._managed = self.objects.by_type([heap.managed for heap in heaps])
        self._groups = [group for heap in heaps for group in heap.roots]
        self._lost_blocks: LostBlocks | None = None
        self._find_holders()

    def _find_holders(self) -> None:
        target, objects = self._target, self.objects
        rest, fixed = root_spans(target, objects), fixed_spans(objects)
        variables = [Variables(target, each, rest & each.spans, fixed) for each in target.modules]
        self._groups += unnamed_roots(target, objects, rest)
        builder, live = GraphBuilder(target, objects), Live(target, objects)
        builder.add_edges(
            np.concatenate([np.zeros(0, np.int64), *(v.lone_pointers() for v in variables)])
        )
        self._all_edges = builder.complete
        self._searched_all &= builder.complete
        self._groups += [group for each in variables for group in each.roots(live)]
        counts = (int(np.max(group.numbers, initial=0)) + 1 for group in self._groups)
        self._first_roots = [0, *itertools.accumulate(counts)]
        pointed = [self._pointed_to(group, live) for group in self._groups]

        graph = builder.finish()
        self.forest = forest = Forest(graph)
        self._grow(forest, pointed)
        self._place_unreached(forest, graph)
        del graph, pointed
        forest.finish()
        totals = forest.totals(objects.sizes)
        for top in list(Recheck(target, objects, forest, builder).broken(totals, self._group)):
            forest.move(top, self._number_of(Fate.UNKNOWN), totals)
        self.tree = HolderTree(target, objects, forest, self._root)
        self.tree.name_largest(totals)
        del totals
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
                if turn == (Rank.NATIVE_GLOBAL, Tier.PASSING):
                    forest.follow_weak()
                forest.grow(*map(np.concatenate, zip(*turns[turn], strict=True)))
            forest.resume(waiting)
            forest.follow_weak()

    def _place_unreached(self, forest: Forest, graph: Graph) -> None:
        objects = self.objects
        unheld = Fate.LOST if self._searched_all else Fate.UNKNOWN

        def give(fate: Fate, chosen: I64) -> None:
            roots = np.full(len(chosen), self._number_of(fate), np.int32)
            forest.grow(roots, chosen.astype(np.int32))
            forest.follow_weak()

        for number, heap in enumerate(objects.heaps if self._all_edges else ()):
            if type(heap).leaked is not Heap.leaked:
                what = f"Lost objects of {heap.name} were not looked for"
                leaked = attempt(self._target, what, self._leaked, number, graph)
                give(unheld, np.zeros(0, np.int64) if leaked is None else leaked)
        unused = Fate.GARBAGE if self._all_edges else Fate.UNKNOWN
        give(unused, np.flatnonzero(forest.unreached & self._managed[objects.types]))
        if self._searched_all and not self._managed.all():
            self._lost_blocks = LostBlocks(self._target, objects, np.flatnonzero(forest.unreached))
            give(Fate.UNKNOWN, self._lost_blocks.doubtful())
        give(unheld, np.flatnonzero(forest.unreached))

    def _leaked(self, number: int, graph: Graph) -> I64:
        objects = self.objects
        own = np.flatnonzero(
            self.forest.unreached & (objects.heap_of_type == number)[objects.types]
        )
        pointers = np.zeros(len(objects), np.int32)
        np.add.at(pointers, graph.targets, np.int32(1))
        counts = pointers[own].astype(np.int64)
        return own[objects.heaps[number].leaked(objects.addresses[own], counts)]

    def _number_of(self, fate: Fate) -> int:
        """The number of the root that stands for it."""
        return self._first_roots[-1] + list(Fate).index(fate)

    def _group(self, number: int) -> Roots | None:
        group = bisect.bisect_right(self._first_roots, number) - 1
        return self._groups[group] if group < len(self._groups) else None

    def _root(self, number: int) -> Root:
        roots = self._group(number)
        number -= self._first_roots[bisect.bisect_right(self._first_roots, number) - 1]
        if roots is None:
            fate = list(Fate)[number]
            return Root(partial(UNHELD.__getitem__, fate), fate)
        name = partial(attempt, self._target, "Some roots were not named", roots.name, number)
        return Root(name, internal=roots.internal or roots.rank == Rank.RUNTIME)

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
        totals = heap_totals(heap, owned, self._resident_bytes(own & ~(garbage & heap.managed)))
        what = f"No remedy was found for {heap.name}"
        totals.remedy = attempt(self._target, what, heap.remedy, totals.free_bytes)
        return totals

    def _lost(self) -> int | None:
        blocks = self._lost_blocks
        if blocks is None or (again := blocks.confirm(self._with_fate(Fate.LOST))) is None:
            return None
        chosen = np.zeros(len(self.objects), np.bool_)
        chosen[again] = True
        return self._resident_bytes(chosen)
