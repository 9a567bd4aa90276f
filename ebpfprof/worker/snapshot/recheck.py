"""Reads the links to large native structures again, and finds those that are gone.

A block may have been freed, and its address given to another, between the reading of the pointer
to it and that of its contents. Its holder would then get all that the other one leads to.
"""

from collections.abc import Callable, Iterator

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.worker.snapshot.forest import Forest
from ebpfprof.worker.snapshot.heap import Rank, Roots
from ebpfprof.worker.snapshot.live import Live
from ebpfprof.worker.snapshot.objects import NOWHERE, Objects
from ebpfprof.worker.snapshot.pointers import GraphBuilder
from ebpfprof.worker.snapshot.target import Target
from ebpfprof.worker.snapshot.variables import Tier

_HEAVY = 1 << 16
_MOST_CHECKED = 1024
_LARGEST_READ = 1 << 20
_MOST_BYTES = 1 << 24
_MOST_FOLLOWED = 16


class Recheck:
    def __init__(
        self, target: Target, objects: Objects, forest: Forest, builder: GraphBuilder
    ) -> None:
        self._memory, self._objects, self._forest = target.memory, objects, forest
        self._fresh, self._heads, self._live = builder.fresh, builder.heads, Live(target, objects)
        self._bytes_left = _MOST_BYTES
        self._words: dict[int, tuple[I64, np.ndarray]] = {}

    def broken(self, totals: np.ndarray, group: Callable[[int], Roots | None]) -> Iterator[int]:
        """Objects that hold much below a variable, and that their parent no longer leads to."""
        objects, forest = self._objects, self._forest
        heavy = np.flatnonzero(totals >= _HEAVY)
        native = objects.by_type([not heap.managed for heap in objects.heaps])
        heavy = heavy[
            native[objects.types[heavy]] & (totals[heavy] - objects.sizes[heavy] >= _HEAVY)
        ]
        heavy = heavy[~self._fresh[heavy] & ~forest.is_deep(heavy)]
        for child in heavy[totals[heavy].argsort()[::-1][:_MOST_CHECKED]].tolist():
            *above, root = forest.ancestors(child)
            if not (roots := group(~root)) or roots.rank != Rank.NATIVE_GLOBAL:
                continue
            if not above:
                if roots.tier == Tier.PASSING:
                    yield child
            elif native[objects.types[above[0]]] and not self._leads(above[0], child):
                yield child

    def _leads(self, parent: int, child: int) -> bool:
        """Also if there is no way to tell."""
        objects, live = self._objects, self._live
        address, size = int(objects.addresses[parent]), int(objects.scanned[parent])
        if parent not in self._words:
            if not 0 < size <= min(_LARGEST_READ, self._bytes_left):
                return True
            self._bytes_left -= size
            words = self._memory.array(address, size // 8, np.int64)
            # Such a list hangs from its fresh nodes. What else the head led to is another's.
            heads = (self._heads - address) // 8
            words[heads[(heads >= 0) & (heads < len(words))]] = 0
            self._words[parent] = words, objects.find(words)
        words, children = self._words[parent]
        if child in children:
            return True
        # A queue may have moved on, or a table may have been replaced by a larger one.
        new = words[(children == NOWHERE) & live.may_be_new(words)].tolist()
        new = list(filter(self._memory.region_at, new))[:_MOST_FOLLOWED]
        met = [each for pointer in new for each in live.follow(pointer)]
        if len(known := children[children != NOWHERE]) <= _MOST_FOLLOWED:
            met += known.tolist()
            for _, nodes in live.lists(address + 8 * np.flatnonzero(words > 0)[:_MOST_FOLLOWED]):
                met += objects.find(nodes).tolist()
        return self._forest.has_below(child, np.array(met, np.int32))
