"""Names the roots and the chains of fields that hold the most, and adds up what each holds."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.common.snapshots import (
    NO_HOLDER,
    SMALL_ROOTS,
    UNHELD,
    Fate,
    Holder,
    Origin,
    Role,
    TypeTotal,
)
from ebpfprof.common.symbols import Symbol
from ebpfprof.worker.snapshot.forest import Forest
from ebpfprof.worker.snapshot.heap import ELEMENT
from ebpfprof.worker.snapshot.objects import NOWHERE, Objects, slices
from ebpfprof.worker.snapshot.readers import attempt
from ebpfprof.worker.snapshot.spans import Spans
from ebpfprof.worker.snapshot.target import Target

LARGE_OBJECT = 1 << 14
_LEAST_BYTES = 4096
_MOST_HOLDERS = 600
_MOST_LINKS = 3000
_MOST_STEPS = 8
_MOST_BRANCHES = 24
"""An object with more large children than this is a container, and its holder's path ends there."""
_MOST_TYPES = 12
_MOST_ORIGINS = 8
_LONGEST_NAME = 200


class Root(NamedTuple):
    name: Callable[[], str | None]
    fate: Fate = Fate.HELD
    internal: bool = False


class HolderTree:
    def __init__(
        self, target: Target, objects: Objects, forest: Forest, root: Callable[[int], Root]
    ) -> None:
        self._target = target
        self._objects, self._forest, self._root = objects, forest, root
        self.holders = [Holder(SMALL_ROOTS, NO_HOLDER, Fate.HELD, 0, 0, 0, [])]
        self._numbers: dict[tuple[int, str], int] = {}
        self._steps: list[tuple[str, ...]] = [()]
        self.of_objects = np.full(len(objects), NO_HOLDER, np.int16)
        """The deepest holder of each."""
        self.entries: dict[int, int] = {}
        """By holder: the object that its path leads to, or the one of them that holds the most."""
        self.types: list[TypeTotal] = []
        """Of all holders but the garbage."""

    def add_up(self, resident: Spans) -> None:
        objects = self._objects
        totals: list[defaultdict[int, I64]] = [defaultdict(_nothing) for _ in self.holders]
        for number, kind, amounts in self._census():
            totals[number][kind] += amounts
        large = np.flatnonzero(objects.sizes >= LARGE_OBJECT)
        starts, sizes = objects.addresses[large], objects.sizes[large].astype(np.int64)
        absent = sizes - resident.covered(starts, starts + sizes)
        untouched = np.bincount(self.of_objects[large], absent, len(self.holders)).astype(np.int64)
        whole: defaultdict[int, I64] = defaultdict(_nothing)
        for number, holder in reversed(list(enumerate(self.holders))):
            holder.objects, holder.bytes = map(int, sum(totals[number].values(), _nothing()))
            holder.untouched_bytes = int(untouched[number])
            holder.types = self._largest(totals[number], _MOST_TYPES)
            if holder.parent != NO_HOLDER:
                untouched[holder.parent] += untouched[number]
            if holder.parent != NO_HOLDER or holder.fate != Fate.GARBAGE:
                above = whole if holder.parent == NO_HOLDER else totals[holder.parent]
                for kind, amounts in totals[number].items():
                    above[kind] += amounts
        self.types = self._largest(whole, 4 * _MOST_TYPES)
        self._add_origins()

    def name_largest(self, totals: np.ndarray) -> None:
        forest = self._forest
        tops = np.flatnonzero(forest.parents < 0)
        roots, of_tops = np.unique(~forest.parents[tops], return_inverse=True)
        held = np.bincount(of_tops, totals[tops], len(roots))
        of_roots = np.zeros(len(roots), np.int16)
        for rank, place in enumerate((-held).argsort(kind="stable").tolist()):
            root = self._root(int(roots[place]))
            if root.fate != Fate.HELD or (rank < _MOST_HOLDERS / 2 and held[place] >= _LEAST_BYTES):
                of_roots[place] = self._top(root)
            elif rank > _MOST_HOLDERS:
                break
        for place in range(max(len(roots) - len(Fate), 0), len(roots)):
            if (root := self._root(int(roots[place]))).fate != Fate.HELD:
                of_roots[place] = self._top(root)
        self.of_objects[tops] = of_roots[of_tops]
        self._descend(np.flatnonzero(totals >= _LEAST_BYTES), totals)
        for level, parents in forest.by_level():
            inherits = self.of_objects[level] == NO_HOLDER
            self.of_objects[level[inherits]] = self.of_objects[parents[inherits]]

    def _top(self, root: Root) -> int:
        if (name := root.name()) is None:
            return self._holder(NO_HOLDER, UNHELD[Fate.UNKNOWN], Fate.UNKNOWN)
        number = self._holder(NO_HOLDER, name, root.fate)
        self.holders[number].internal = root.internal
        return number

    def _descend(self, heavy: I64, totals: I64) -> None:
        """Follows the links to the objects that hold much, the heaviest first."""
        heavy = heavy[self._forest.parents[heavy].argsort(kind="stable")]
        parents, queue = self._forest.parents[heavy], list[tuple[int, int]]()

        def push(children: I64) -> None:
            if len(children) <= _MOST_BRANCHES:
                for child in children.tolist():
                    heapq.heappush(queue, (-int(totals[child]), child))

        tops = heavy[parents < 0]
        for number in np.unique(self.of_objects[tops]).tolist():
            if number and self.holders[number].fate == Fate.HELD:
                push(tops[self.of_objects[tops] == number])
        for _ in range(_MOST_LINKS):
            if not queue or len(self.holders) >= _MOST_HOLDERS:
                return
            _, child = heapq.heappop(queue)
            if self._forest.parents[child] < 0 or self._step(child):
                self.entries.setdefault(int(self.of_objects[child]), child)
                push(heavy[slice(*parents.searchsorted([child, child + 1]))])

    def _step(self, child: int) -> bool:
        """Gives an object its holder, by the link from its parent. False if the path ends."""
        objects, parent = self._objects, int(self._forest.parents[child])
        above = int(self.of_objects[parent])
        heap, addresses = objects.heap_of(parent), objects.addresses[[parent, child]].tolist()
        link = attempt(self._target, "Some fields were not named", heap.link, *addresses)
        steps = self._steps[above]
        # A link that repeats itself is that of a list or a tree.
        recurs = objects.types[parent] == objects.types[child] and link != ELEMENT
        plumbing = objects.type_table[int(objects.types[child])].role == Role.PLUMBING
        if link is None or len(steps) > _MOST_STEPS or (link and recurs and not plumbing):
            return False
        self.of_objects[child] = self._holder(above, link, Fate.HELD) if link else above
        return True

    def _holder(self, parent: int, name: str, fate: Fate) -> int:
        name = printable(name)
        if (parent, name) not in self._numbers:
            self._numbers[parent, name] = len(self.holders)
            self._steps.append((*(self._steps[parent] if parent != NO_HOLDER else ()), name))
            self.holders.append(Holder("".join(self._steps[-1]), parent, fate, 0, 0, 0, []))
            self.holders[-1].internal = parent != NO_HOLDER and self.holders[parent].internal
        return self._numbers[parent, name]

    def _census(self) -> Iterator[tuple[int, int, I64]]:
        """Holders and types, with a count of objects and of bytes. A pair may come again."""
        objects, kinds = self._objects, len(self._objects.type_table)
        keys, amounts = np.zeros(0, np.int64), np.zeros((2, 0))
        for part in slices(len(objects)):
            new = self.of_objects[part].astype(np.int64) * kinds + objects.types[part]
            sizes = objects.sizes[part]
            if (low := new.min()) + len(new) > new.max():  # Counting is faster than sorting.
                added = np.array([np.bincount(new - low), np.bincount(new - low, sizes)])
                new, added = low + (used := np.flatnonzero(added[0])), added[:, used]
            else:
                added = np.array([np.ones(len(sizes)), sizes])
            keys, places = np.unique(np.append(keys, new), return_inverse=True)
            weights = np.hstack([amounts, added])
            amounts = np.array([np.bincount(places, each) for each in weights])
        for key, pair in zip(keys.tolist(), amounts.T.astype(np.int64), strict=True):
            yield *divmod(key, kinds), pair

    def _largest(self, totals: dict[int, I64], most: int) -> list[TypeTotal]:
        """Types that have the same name are merged."""
        objects, merged = self._objects, dict[tuple[str, bool], TypeTotal]()
        for kind, (count, size) in totals.items():
            name, role = objects.type_table[kind]
            managed = objects.heaps[int(objects.heap_of_type[kind])].managed
            total = merged.setdefault((name, managed), TypeTotal(name, role, managed, 0, 0))
            total.objects, total.bytes = total.objects + int(count), total.bytes + int(size)
        ordered = sorted(merged.values(), key=lambda total: -total.bytes)
        own = itertools.islice((each for each in ordered[most:] if each.role == Role.OWN), 4)
        chosen = [*ordered[:most], *own]
        for total in chosen:
            total.name = printable(total.name)
        return chosen

    def _add_origins(self) -> None:
        objects = self._objects
        samples = [sample for heap in objects.heaps for sample in heap.samples]
        found = objects.find(np.array([sample.address for sample in samples], np.int64))
        origins: list[defaultdict[tuple[tuple[Symbol, ...], str], int]]
        origins = [defaultdict(int) for _ in self.holders]
        for sample, index in zip(samples, found.tolist(), strict=True):
            holder = NO_HOLDER if index == NOWHERE else int(self.of_objects[index])
            while holder != NO_HOLDER:
                name = objects.type_table[int(objects.types[index])].name
                origins[holder][sample.frames, name] += sample.bytes
                holder = self.holders[holder].parent
        for each, sizes in zip(self.holders, origins, strict=True):
            largest = heapq.nlargest(_MOST_ORIGINS, sizes.items(), key=lambda item: item[1])
            each.origins = [Origin(list(frames), name, size) for (frames, name), size in largest]


def printable(name: str) -> str:
    return name[:_LONGEST_NAME].encode(errors="replace").decode()


def _nothing() -> I64:
    return np.zeros(2, np.int64)
