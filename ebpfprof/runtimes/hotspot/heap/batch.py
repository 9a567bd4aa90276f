"""Objects and references that have been read, in as little memory as will do."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from ebpfprof.runtimes.hotspot.heap.objects import Found, References
from ebpfprof.runtimes.hotspot.heap.vm import Vm


class Edges(NamedTuple):
    """The addresses are packed."""

    owners: np.ndarray
    slots: np.ndarray
    """The offset in units of four bytes. It is exact for a field, but not for an element."""
    targets: np.ndarray

    @classmethod
    def of(cls, vm: Vm, found: References) -> Self:
        slots = (found.offsets >> 2).astype(np.uint16)
        return cls(vm.pack(found.owners), slots, vm.pack(found.targets))


class Batch(NamedTuple):
    """The addresses are packed, and in ascending order."""

    addresses: np.ndarray
    types: np.ndarray
    sizes: np.ndarray
    edges: list[Edges]

    @classmethod
    def of(cls, vm: Vm, found: Found, references: Iterable[References]) -> Self:
        edges = [Edges.of(vm, each) for each in references if len(each.owners)]
        return cls(vm.pack(found.addresses), _narrow(found.types), _narrow(found.sizes), edges)


def _narrow(values: np.ndarray) -> np.ndarray:
    dtype = np.min_scalar_type(int(values.max(initial=0)))
    return values.astype(np.int64 if dtype.itemsize == 8 else dtype)
