"""Looks at single blocks as they are now. The process has run on since its objects were listed."""

from collections.abc import Iterator

import numpy as np

from ebpfprof.common.arrays import I64, Bools
from ebpfprof.worker.snapshot.heap import Heap
from ebpfprof.worker.snapshot.objects import NOWHERE, Objects, union
from ebpfprof.worker.snapshot.readers import attempt
from ebpfprof.worker.snapshot.target import Target

_MOST_STEPS = 1 << 15
_BYTES_IN_STEP = 1 << 11
_LONGEST_FOLLOWED = 1 << 24
_LIST_LENGTH = 256
_LINK_WORDS = 16
_MOST_LINKS = 4
_AGREEING, _MOST_FAILURES = 4, 8
_LARGEST_HEADER = 32
_MOST_HEADS = 64


class Live:
    """It does a limited amount of work, and then finds nothing more."""

    def __init__(self, target: Target, objects: Objects) -> None:
        self._target, self._memory, self._objects = target, target.memory, objects
        self._heaps = [heap for heap in objects.heaps if tells_sizes(heap)]
        pairs = zip(objects.spans, objects.heaps, strict=True)
        others = [spans for spans, heap in pairs if not tells_sizes(heap)]
        self._foreign = union([*others, *(module.spans for module in target.modules)])
        self._steps_left = _MOST_STEPS if self._heaps else 0

    def size_now(self, address: int) -> int:
        what = "Some new blocks were not read"
        sizes = (attempt(self._target, what, heap.size_now, address) for heap in self._heaps)
        return max(filter(None, sizes), default=0)

    def may_be_new(self, pointers: I64) -> Bools:
        """Of pointers that lead to no known object."""
        flags: Bools = (pointers > 0) & (pointers % 8 == 0) & ~self._foreign.holds(pointers)
        return flags

    def follow(self, pointer: int) -> list[int]:
        """The objects that are reached through a newer one, and through the new ones after it."""
        waiting, seen, found = [pointer], {pointer}, []
        while waiting and self._steps_left > 0:
            size = min(self.size_now(address := waiting.pop()), _LONGEST_FOLLOWED)
            self._steps_left -= 1 + size // _BYTES_IN_STEP
            if size >= 8:
                words = self._memory.array(address, size // 8, np.int64)
                children = self._objects.find(words := words[(words > 0) & (words % 8 == 0)])
                found += children[children != NOWHERE].tolist()
                words = words[children == NOWHERE]
                new = set(words[self.may_be_new(words)][:_MOST_STEPS].tolist()) - seen
                seen |= new
                waiting += filter(self._memory.region_at, new)
        return found

    def lists(self, slots: I64) -> Iterator[tuple[int, I64]]:
        """The places of the slots that lead to long native lists, and the nodes near each head."""
        own = np.flatnonzero(~self._foreign.holds(self._memory.gather(slots)))
        for place in own[:_MOST_HEADS].tolist():
            nodes = self._lasting_nodes(int(slots[place]))
            if nodes and tells_sizes(self._objects.heap_of(nodes[-1])):
                yield place, self._objects.addresses[nodes]

    def is_unchanged(self, index: int) -> bool:
        """Whether a block of its size is still at this object's address."""
        objects = self._objects
        size = self.size_now(int(objects.addresses[index]))
        return size > 0 and 0 <= int(objects.sizes[index]) - size <= _LARGEST_HEADER

    def _lasting_nodes(self, slot: int) -> list[int]:
        """A node may pass to another list while it is read, so several readings must agree."""
        common: list[int] = []
        agreeing = failures = 0
        while failures < _MOST_FAILURES and self._steps_left > 0:
            nodes = self._list_at(slot)
            if shared := _common_run(common, nodes):
                common, agreeing = shared, agreeing + 1
            elif nodes:
                common, agreeing, failures = nodes, 1, failures + 1
            else:
                failures += 1 if common else 2
            if agreeing == _AGREEING:
                return common
        return []

    def _list_at(self, slot: int) -> list[int]:
        """The first nodes may last only for microseconds, so nothing is checked on the way."""
        memory, objects = self._memory, self._objects
        self._steps_left -= 1
        words = memory.unpack(f"{_LINK_WORDS}q", head := memory.word(slot))
        links = [n for n, word in enumerate(words) if word % 8 == 0 and memory.region_at(word)]
        for link in links[:_MOST_LINKS]:
            if len(nodes := self._chain(words[link], 8 * link)) == _LIST_LENGTH:
                found = objects.find(np.array([head, *nodes]))
                found = found[found != NOWHERE]
                # A link beyond the head's end is that of the block next to it.
                if len(found) and 8 * link < objects.scanned[found[-1]]:
                    alike: list[int] = found[
                        objects.types[found] == objects.types[found[-1]]
                    ].tolist()
                    return alike
        return []

    def _chain(self, node: int, offset: int) -> list[int]:
        nodes: dict[int, None] = {}
        while len(nodes) < _LIST_LENGTH and node not in nodes and self._memory.region_at(node):
            nodes[node] = None
            node = self._memory.word(node + offset)
        self._steps_left -= len(nodes) // 4
        return list(nodes)


def _common_run(first: list[int], second: list[int]) -> list[int]:
    """The last nodes that follow one another in both, if they are many."""
    places, run = {node: place for place, node in enumerate(second)}, list[int]()
    for node in reversed(first):
        if node in places and (not run or places[node] + 1 == places[run[-1]]):
            run.append(node)
        elif run:
            break
    return run[::-1] if len(run) >= _LIST_LENGTH // 4 else []


def tells_sizes(heap: Heap) -> bool:
    return not heap.moves and type(heap).size_now is not Heap.size_now
