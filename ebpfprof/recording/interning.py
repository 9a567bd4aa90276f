"""Gives each distinct stack a node in a prefix tree, a whole batch at a time."""

import numpy as np

from ebpfprof.common.arrays import I64, U8, U32, U64, ranges
from ebpfprof.recording.array_ops import extended
from ebpfprof.recording.schema import ROOTS

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_STRIDE = 8


class KeyTable:
    """Numbers 64-bit keys from 1. A hash table with linear probing, about 20 bytes a key."""

    def __init__(self) -> None:
        self.count = 0
        self._keys: U64 = np.zeros(1024, np.uint64)
        self._slots: U32 = np.zeros(1 << 15, np.uint32)

    def find(self, keys: U64) -> I64:
        """Each key's number, or 0."""
        slots = self._home(keys)
        numbers = self._slots[slots].astype(np.int64)
        probing = np.flatnonzero((self._keys[numbers] != keys) & (numbers != 0))
        while len(probing):
            slots[probing] = at = (slots[probing] + 1) & (len(self._slots) - 1)
            numbers[probing] = found = self._slots[at].astype(np.int64)
            probing = probing[(self._keys[found] != keys[probing]) & (found != 0)]
        return numbers

    def add(self, keys: U64) -> tuple[I64, I64]:
        """Each key's number, and where the new keys first stand, in the order of their numbers."""
        numbers = self.find(keys)
        unknown = np.flatnonzero(numbers == 0)
        if not len(unknown):
            return numbers, unknown
        first_alike = _first_alike(keys[unknown])
        is_first = first_alike == np.arange(len(unknown))
        numbers[unknown] = (self.count + is_first.cumsum())[first_alike]
        new = unknown[is_first]
        start, self.count = self.count + 1, self.count + len(new)
        self._keys = extended(self._keys, start, keys[new])
        if self.count * 2 > len(self._slots):
            self._slots = np.zeros(1 << (self.count * 4).bit_length(), np.uint32)
            start = 1
        self._place(np.arange(start, self.count + 1))
        return numbers, new

    def _place(self, numbers: I64) -> None:
        slots = self._home(self._keys[numbers])
        while len(numbers):
            free = self._slots[slots] == 0
            self._slots[slots[free]] = numbers[free]
            beaten = self._slots[slots] != numbers
            numbers, slots = numbers[beaten], (slots[beaten] + 1) & (len(self._slots) - 1)

    def _home(self, keys: U64) -> I64:
        shift = np.uint64(65 - len(self._slots).bit_length())
        return ((keys * _GOLDEN) >> shift).view(np.int64)


def _first_alike(keys: U64) -> I64:
    """For each key, the index of its first occurrence."""
    order = keys.argsort()
    ordered = keys[order]
    starts = np.flatnonzero(np.concatenate(([True], ordered[1:] != ordered[:-1])))
    first = np.empty(len(keys), np.int64)
    first[order] = np.minimum.reduceat(order, starts).repeat(np.diff(starts, append=len(keys)))
    return first


def _mix(values: U64) -> U64:
    """The finaliser of SplitMix64, in place."""
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values


class StackInterner:
    """Knows a path from the root by the sum of a hash of each (ending, depth, frame) on it.

    So one cumulative sum names every prefix of every stack, with no loop over the depth. Among ten
    million nodes, the chance that any two collide is 3 in a million.
    """

    def __init__(self, first_node: int = ROOTS) -> None:
        self._first_node = first_node
        self._paths = KeyTable()

    @property
    def added(self) -> int:
        return self._paths.count

    def add(self, endings: U8, depths: U32, frames: U32) -> tuple[I64, I64, I64]:
        """Each stack's node; then for each new node, how far back its parent is, and its frame."""
        lengths = depths.astype(np.int64)
        ends = lengths.cumsum()
        starts = ends - lengths
        roots = endings.astype(np.int64)
        if not len(frames):
            return roots, lengths[:0], lengths[:0]

        # Each stack comes leaf first, so reversing the batch puts every parent before its child.
        frames, lengths, roots = frames[::-1], lengths[::-1], roots[::-1]
        starts, ends = len(frames) - ends[::-1], len(frames) - starts[::-1]
        places = ranges((roots << 24) + 1, lengths)
        sums = _mix((places << 32 | frames).view(np.uint64)).cumsum()
        before = np.where(starts > 0, sums[starts - 1], np.uint64(0))

        # A look-up is a cache miss, and most of a new stack is a known prefix: stride over it.
        strides = lengths // _STRIDE
        stack = np.arange(len(lengths)).repeat(strides)
        at = starts[stack] + ranges(np.ones_like(strides), strides) * _STRIDE - 1
        known = self._paths.find(sums[at] - before[stack]) > 0
        skipped = np.maximum(np.bincount(stack[known], minlength=len(lengths)) * _STRIDE - 1, 0)
        counts = lengths - skipped
        at = ranges(starts + skipped, counts)
        numbers, new = self._paths.add(sums[at] - before.repeat(counts))

        nodes, at = numbers + (self._first_node - 1), at[new]
        parents = np.where(places[at] & 0xFFFFFF == 1, places[at] >> 24, nodes[new - 1])
        leaves = np.where(lengths > 0, nodes[counts.cumsum() - 1], roots)
        return leaves[::-1], nodes[new] - parents, frames[at].astype(np.int64)
