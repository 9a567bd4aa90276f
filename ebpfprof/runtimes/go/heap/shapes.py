"""Tells the type of a small object from its size and pointer bitmap, if only one type has them."""

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise

import numpy as np

from ebpfprof.runtimes.go.heap.bitmaps import LARGEST_SMALL
from ebpfprof.runtimes.go.heap.code import Code
from ebpfprof.runtimes.go.heap.forms import CONTAINER_PARTS
from ebpfprof.runtimes.go.heap.program import Program
from ebpfprof.runtimes.go.heap.spans import SIZE_CLASSES, rounded
from ebpfprof.runtimes.go.heap.types import UNKNOWN, Kind, Type

_ONE_POINTER, _STRING, _INTERFACE = (8, 1), (16, 1), (16, 2)
_MOST_REMEMBERED = 1 << 13


class Shapes:
    def __init__(self, program: Program, code: Code) -> None:
        self._program, self._code = program, code
        parts = (each for name, each in program.structures.items() if name in CONTAINER_PARTS)
        self._containers = {each.descriptor for each in parts}
        self._types: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        """The descriptors that the program allocates, by their shapes."""
        for address, size, mask in self._masks({*code.allocated_types.tolist(), *self._containers}):
            self._types[int(rounded(np.array(size))), mask].append(address)
        elements = {each[1:] for each in self._masks(code.array_types.tolist())}
        self._arrays = {
            (room, sum(mask << step // 8 * n for n in range(count)))
            for step, mask in elements | {_ONE_POINTER, _STRING, _INTERFACE}
            for smaller, room in pairwise(SIZE_CLASSES[SIZE_CLASSES <= LARGEST_SMALL].tolist())
            for count in range(smaller // step + 1, room // step + 1)
        }
        self.used_by = lru_cache(_MOST_REMEMBERED)(self._used_by)

    def only(self, size: int, mask: int) -> Type:
        found = self._types.get((size, mask), ())
        if len(found) == 1 and (size, mask) not in self._arrays:
            return self._program.descriptors.at(found[0])
        return UNKNOWN

    def may_be_structure(self, size: int, mask: int) -> bool:
        """Whether its words are fields: it is no array, and no part of a map or a channel."""
        found = self._types.get((size, mask), ())
        return bool(found) and not self._containers & {*found} and (size, mask) not in self._arrays

    def _used_by(self, users: tuple[int, ...], size: int, mask: int) -> Type:
        """The one structure of this shape that some functions allocate, or are methods of."""
        allocated = {each for pc in users for each in self._code.allocated_in(pc)}
        names = self._program.function_names(np.array(users, np.int64))
        receivers = {
            owner.rpartition("/")[2].replace(".(*", ".")
            for owner, method, _ in (name.partition(").") for name in names)
            if method
        }
        known = self._types.get((size, mask), ())
        types = (self._program.descriptors.at(n) for n in known if receivers or n in allocated)
        found = [each for each in types if each.descriptor in allocated or each.name in receivers]
        return (
            found[0]
            if len(found) == 1 and found[0].own and found[0].kind == Kind.STRUCT
            else UNKNOWN
        )

    def _masks(self, addresses: Iterable[int]) -> list[tuple[int, int, int]]:
        descriptors = self._program.descriptors
        own = (each for each in sorted(addresses) if descriptors.start <= each < descriptors.end)
        return [(address, *found) for address in own if (found := descriptors.mask(address))]
