"""Tells the type of a small object from its size and pointer bitmap, if only one type has them."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from ebpfprof.runtimes.go.heap.code import Code
from ebpfprof.runtimes.go.heap.program import Program
from ebpfprof.runtimes.go.heap.spans import SIZE_CLASSES, rounded
from ebpfprof.runtimes.go.heap.types import UNKNOWN, Descriptors, Type

_MAP_PARTS = ("runtime.hmap", "maps.Map", "maps.table", "runtime.hchan")
_ONE_POINTER, _STRING, _INTERFACE = (8, 1), (16, 1), (16, 2)


class Shapes:
    def __init__(self, program: Program, code: Code) -> None:
        self._descriptors: Descriptors = program.descriptors
        self._types: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        containers = [
            program.structures[n].descriptor for n in _MAP_PARTS if n in program.structures
        ]
        for address, size, mask in self._masks({*code.allocated_types.tolist(), *containers}):
            self._types[int(rounded(np.array(size))), mask].append(address)
        self._containers = set(containers)
        elements = {each[1:] for each in self._masks(code.array_types.tolist())}
        self._arrays = {
            (room, sum(mask << step // 8 * n for n in range(count)))
            for step, mask in elements | {_ONE_POINTER, _STRING, _INTERFACE}
            for smaller, room in zip(
                SIZE_CLASSES[:26].tolist(), SIZE_CLASSES[1:27].tolist(), strict=True
            )
            for count in range(smaller // step + 1, room // step + 1)
        }

    def candidates(self, size: int, mask: int) -> list[Type]:
        """The types that the program allocates with this shape."""
        return [self._descriptors.at(address) for address in self._types.get((size, mask), ())]

    def only(self, size: int, mask: int) -> Type:
        found = self._types.get((size, mask), ())
        if len(found) == 1 and (size, mask) not in self._arrays:
            return self._descriptors.at(found[0])
        return UNKNOWN

    def may_be_structure(self, size: int, mask: int) -> bool:
        """Whether its words are fields: it is no array, and no part of a map or a channel."""
        found = self._types.get((size, mask), ())
        return (
            bool(found) and self._containers.isdisjoint(found) and (size, mask) not in self._arrays
        )

    def _masks(self, addresses: Iterable[int]) -> list[tuple[int, int, int]]:
        descriptors = self._descriptors
        own = (each for each in sorted(addresses) if descriptors.start <= each < descriptors.end)
        return [(address, *found) for address in own if (found := descriptors.mask(address))]
