"""The large binaries, which lie outside the heaps and may be shared."""

import numpy as np

from ebpfprof.common.arrays import I64, Bools
from ebpfprof.runtimes.erlang.heap.layout import WORD
from ebpfprof.runtimes.erlang.heap.lists import walk
from ebpfprof.runtimes.erlang.heap.tally import Part, Tally
from ebpfprof.runtimes.erlang.heap.vm import Vm

_NEXT = 2
_MOST_IN_A_LIST = 1 << 18


class Binaries:
    def __init__(self, vm: Vm, tally: Tally) -> None:
        self._vm, self._tally = vm, tally
        none = np.zeros(0, np.int64)
        self._found = [(none, none, none, np.zeros(0, np.float32))]

    def add(self, owners: I64, lists: I64, weights: np.ndarray | float = 1) -> Bools:
        """Follows lists of the terms that point out of a heap. Each stands for `weights` such.

        Returns which of them were too long or were being moved, and are left out.
        """
        memory, layout = self._vm.memory, self._vm.layout
        nodes = walk(memory, lists, 4, _NEXT, _MOST_IN_A_LIST)
        headers, broken = nodes.words[:, 0], nodes.cut
        broken[nodes.lists[(headers & 3 != 0) | (headers == 0)]] = True
        own = (headers & 0x3F == layout.binary_tag) & ~broken[nodes.lists]
        addresses, which = nodes.words[own, layout.binary_word], nodes.lists[own]
        sizes = memory.gather(addresses + layout.binary_header - WORD)
        sane = self._tally.fit(addresses, sizes)
        shares = np.broadcast_to(np.float32(weights), len(lists))[which[sane]]
        sizes = sizes[sane] + layout.binary_header
        self._found.append((owners[which[sane]], addresses[sane], sizes, shares))
        return broken

    def finish(self) -> None:
        """A binary that several holders refer to goes to the one that refers to the most."""
        owners, addresses, sizes, weights = map(np.concatenate, zip(*self._found, strict=True))
        order = np.lexsort((-np.bincount(owners, sizes * weights)[owners], addresses))
        firsts = np.flatnonzero(np.diff(addresses[order], prepend=0))
        # One that turns up twice in a sample is shared, and stands for no others.
        alone = np.diff(firsts, append=len(order)) == 1
        own = order[firsts]
        weights = np.where(alone, weights[own], 1)
        untouched = self._tally.absent(addresses[own], sizes[own])
        self._tally.add(Part.BINARIES, owners[own], weights, sizes[own] * weights, untouched)
        self._tally.estimate(owners[own], sizes[own] * (weights - 1))
