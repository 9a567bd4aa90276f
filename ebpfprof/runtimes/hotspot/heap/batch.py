"""Objects and references that have been read, in as little memory as will do."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from ebpfprof.common.arrays import I64, Bools
from ebpfprof.runtimes.hotspot.heap.classes import Classes
from ebpfprof.runtimes.hotspot.heap.copy import Source
from ebpfprof.runtimes.hotspot.heap.objects import Found, References
from ebpfprof.runtimes.hotspot.heap.vm import Vm


class Edges(NamedTuple):
    """The addresses are packed."""

    owners: np.ndarray
    slots: np.ndarray
    """The offset in units of four bytes."""
    targets: np.ndarray

    @classmethod
    def of(cls, vm: Vm, found: References) -> Self:
        return cls(vm.pack(found.owners), _narrow(found.offsets >> 2), vm.pack(found.targets))

    def only(self, chosen: Bools) -> "Edges":
        return Edges(self.owners[chosen], self.slots[chosen], self.targets[chosen])


class Batch(NamedTuple):
    """The objects' addresses are packed, and in ascending order."""

    addresses: np.ndarray
    types: np.ndarray
    sizes: np.ndarray
    edges: list[Edges]
    buffers: I64
    """A row for each direct buffer: its address, and that of its native memory. Not packed."""

    @classmethod
    def of(
        cls, classes: Classes, source: Source, found: Found, references: Iterable[References]
    ) -> Self:
        vm, buffers = classes.vm, found.addresses[found.types == classes.direct_buffer]
        native = source.gather(buffers + classes.address_offset, np.int64)
        edges = [Edges.of(vm, each) for each in references if len(each.owners)]
        columns = vm.pack(found.addresses), _narrow(found.types), _narrow(found.sizes)
        return cls(*columns, edges, np.array([buffers, native], np.int64).T)


def merged(vm: Vm, batches: list[Batch]) -> tuple[I64, np.ndarray, np.ndarray]:
    """The addresses, types and sizes of all objects, in order. It empties the list as it goes."""
    batches[:] = (batch for batch in batches if len(batch.addresses))
    batches.sort(key=lambda batch: -int(batch.addresses[0]))
    count, done = sum(len(batch.addresses) for batch in batches), 0
    addresses = np.empty(count, np.int64)
    types = np.empty(count, np.result_type(np.uint8, *{batch.types.dtype for batch in batches}))
    sizes = np.empty(count, np.result_type(np.uint8, *{batch.sizes.dtype for batch in batches}))
    while batches:
        # Those of eden overlap.
        group = [batches.pop()]
        last = group[0].addresses[-1]
        while batches and batches[-1].addresses[0] <= last:
            group.append(batches.pop())
            last = max(last, group[-1].addresses[-1])
        columns = [np.concatenate(each) for each in zip(*(b[:3] for b in group), strict=True)]
        order = columns[0].argsort(kind="stable") if len(group) > 1 else slice(None)
        part = slice(done, done := done + len(columns[0]))
        addresses[part] = vm.unpack(columns[0][order])
        types[part], sizes[part] = columns[1][order], columns[2][order]
    return addresses, types, sizes


def _narrow(values: np.ndarray) -> np.ndarray:
    dtype = np.min_scalar_type(int(values.max(initial=0)))
    return values.astype(np.int64 if dtype.itemsize == 8 else dtype)
