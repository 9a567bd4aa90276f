"""A table of blocks, and how the type of a block is told."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ebpfprof.common.arrays import I64, U16, Bools
from ebpfprof.runtimes.cpython.heap.interpreter import Interpreter
from ebpfprof.runtimes.cpython.heap.layout import BODY, GC_HEADER, TYPE
from ebpfprof.runtimes.cpython.heap.types import BLOCK, DEAD
from ebpfprof.runtimes.cpython.heap.words import NOTHING, Blocks, could_point

MISSING = -1
_COLUMNS = "addresses", "sizes", "types", "extents"
_LARGEST_SCALAR = 64


@dataclass
class Listing:
    """In ascending order. An object starts `header` bytes into its block."""

    addresses: I64
    sizes: np.ndarray
    types: np.ndarray
    extents: U16
    """Of a table in a pool: the first word in use in the high byte, and their count in the low."""

    @classmethod
    def of(cls, addresses: I64 = NOTHING, sizes: I64 = NOTHING, types: I64 = NOTHING) -> Self:
        narrow = (each.astype(_dtype_for(each)) for each in (sizes, types))
        return cls(addresses, next(narrow), next(narrow), np.zeros(len(addresses), np.uint16))

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        """Empties the parts, so that only one column exists twice."""
        whole = cls.of()
        for name in _COLUMNS:
            setattr(whole, name, np.concatenate([getattr(each, name) for each in (whole, *parts)]))
            for part in parts:
                delattr(part, name)
        return whole

    def keep(self, chosen: Bools | I64) -> None:
        for name in _COLUMNS:
            setattr(self, name, getattr(self, name)[chosen])

    def insert(self, other: Self) -> None:
        places = self.addresses.searchsorted(other.addresses)
        for name in _COLUMNS if len(places) else ():
            own, new = getattr(self, name), getattr(other, name)
            setattr(
                self, name, np.insert(own.astype(np.result_type(own, new), copy=False), places, new)
            )

    def find(self, pointers: I64) -> I64:
        """The index of the block that each points into, or `MISSING`."""
        if not len(self.addresses):
            return np.full(len(pointers), MISSING)
        nearest = self.addresses.searchsorted(pointers, "right") - 1
        inside = pointers - self.addresses[nearest] < self.sizes[nearest]
        return np.where(inside, nearest, MISSING)


def classify(python: Interpreter, blocks: Blocks) -> I64:
    """An object is a reference count and a type, after the header that the type asks for."""
    found, left = np.zeros(len(blocks.places), np.int64), np.arange(len(blocks.places))
    for header in (0, GC_HEADER, 2 * GC_HEADER):
        pointers = blocks.field(left, header + TYPE)
        places = (could_point(pointers) & (pointers & 7 == 0)).nonzero()[0]
        chosen, counts = left[places], blocks.field(left[places], header)
        alive, dead = python.is_count(counts), counts == 0
        if python.minor >= 14:
            # The count of an object on a free list links it to the next.
            small = blocks.sizes[chosen] <= _LARGEST_SCALAR
            dead = ~alive & (blocks.field(chosen, header - GC_HEADER) == 0 if header else small)
        likely = ((alive | dead) & (blocks.sizes[chosen] >= header + BODY)).nonzero()[0]
        numbers = python.types.numbers(pointers[places[likely]])
        numbers[python.types.column("header")[numbers] != header] = BLOCK
        listed = python.types.column("free_listed")[numbers]
        found[chosen[likely]] = np.where(alive[likely], numbers, DEAD * listed)
        left = (found == BLOCK).nonzero()[0]
    return found


def _dtype_for(values: I64) -> type[np.integer]:
    largest = values.max(initial=0)
    return np.uint16 if largest < 1 << 16 else np.int32 if largest < 1 << 31 else np.int64
