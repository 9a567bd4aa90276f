"""Finds the objects in a stretch of the heap, and the references in them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I32, I64, Bools, batches, ranges
from ebpfprof.runtimes.hotspot.heap.classes import NO_CLASS, Classes
from ebpfprof.runtimes.hotspot.heap.copy import Copy, Source, copy_of
from ebpfprof.runtimes.hotspot.heap.vm import Vm
from ebpfprof.worker.snapshot.memory import PIECE_BYTES

_COMPACT_CLASS_SHIFT = 42
_FORWARDED = 3
_ELEMENTS = 1 << 16


class Found(NamedTuple):
    """Objects, in ascending order."""

    addresses: I64
    types: I32
    sizes: I64

    def only(self, chosen: Bools | I64 | slice) -> "Found":
        return Found(self.addresses[chosen], self.types[chosen], self.sizes[chosen])


class References(NamedTuple):
    owners: I64
    offsets: I64
    targets: I64

    def only(self, chosen: Bools | I64) -> "References":
        return References(self.owners[chosen], self.offsets[chosen], self.targets[chosen])


def classes_at(classes: Classes, source: Source, addresses: I64) -> I32:
    """`NO_CLASS` where there is no object's header."""
    marks = source.gather(addresses, np.uint64)
    if classes.vm.compact_headers:
        types = classes.of_keys((marks >> _COMPACT_CLASS_SHIFT).astype(np.uint32))
    else:
        types = classes.of_keys(source.gather(addresses + 8, np.uint32))
        types *= marks >> 52 == 0
    types *= marks & 3 != _FORWARDED
    return types


def objects_at(classes: Classes, source: Source, addresses: I64, limits: I64 | int) -> Found:
    """Those that have a header, and end within their limit."""
    types = classes_at(classes, source, addresses)
    sizes, offsets = classes.base_sizes.take(types), classes.length_offsets.take(types)
    varying = np.flatnonzero(offsets)
    lengths = source.gather(addresses[varying] + offsets[varying], np.uint32).astype(np.int64)
    sizes[varying] += lengths << classes.shifts.take(types[varying])
    sizes += -sizes & classes.vm.alignment - 1
    valid = (types != NO_CLASS) & (sizes > 0) & (addresses + sizes <= limits)
    return Found(addresses, types, sizes).only(np.flatnonzero(valid))


def candidates(classes: Classes, piece: Copy, start: int, end: int, limit: int) -> Found:
    """All that looks like an object, starts in a range, and ends within the limit."""
    size = end - start
    halves = piece.array(start, size // 4 + 2, np.uint32)
    keys = halves[1::2] >> _COMPACT_CLASS_SHIFT - 32 if classes.vm.compact_headers else halves[2::2]
    lowest, highest = classes.key_range
    near = np.flatnonzero(keys[: size // 8] - np.uint32(lowest) <= highest - lowest)
    return objects_at(classes, piece, start + 8 * near, limit)


def walk(
    classes: Classes, source: Source, start: int, limit: int
) -> tuple[Found, Iterator[References], int]:
    """The objects of one piece of a space that has no gaps, and where the next piece starts."""
    end = min(start + PIECE_BYTES, limit)
    piece = copy_of(source, start, end)
    found = _chain(candidates(classes, piece, start, end, limit))
    if len(found.addresses) and (last := int(found.addresses[-1] + found.sizes[-1])) > end:
        if found.addresses[-1] == start:
            return found, references(classes, source, found), last
        found, end = found.only(slice(-1)), int(found.addresses[-1])
    return found, references(classes, piece, found), end


def _chain(found: Found) -> Found:
    """Without the false headers, which lie inside an object."""
    starts, ends = found.addresses, found.addresses + found.sizes
    inside = np.flatnonzero(starts[1:] < ends[:-1]) + 1
    if not len(inside):
        return found
    # Most stand alone: no object ends where they start. Only the rest take a step of the loop.
    borders = np.zeros((starts[-1] - starts[0] >> 3) + 2, np.bool_)
    borders.put(ends - starts[0] >> 3, True, mode="clip")
    kept = np.ones(len(starts), np.bool_)
    kept[inside] = borders[starts[inside] - starts[0] >> 3]
    found, starts, ends = found.only(kept), starts[kept], ends[kept]
    outer, kept, reached = np.flatnonzero(starts[1:] < ends[:-1]), np.ones(len(ends), np.bool_), 0
    for index, after in zip(outer.tolist(), starts.searchsorted(ends[outer]).tolist(), strict=True):
        if index >= reached:
            kept[index + 1 : after], reached = False, after
    return found.only(kept)


def references(classes: Classes, source: Source, found: Found) -> Iterator[References]:
    """In batches, without the null ones and the static fields."""
    vm, counts = classes.vm, classes.slot_counts.take(found.types)
    for part in batches(counts):
        owners = found.addresses[part].repeat(counts[part])
        slots = ranges(classes.first_slots.take(found.types[part]), counts[part])
        offsets = classes.slot_offsets.take(slots)
        yield present(vm, owners, offsets, source.gather(owners + offsets, vm.oop))
    if len(arrays := np.flatnonzero(classes.has_elements.take(found.types))):
        yield from _elements(classes, source, found.only(arrays), vm.oop)
        # A collection compresses the references in a virtual thread's frames.
        if vm.compressed_oops and len(chunks := arrays[found.types[arrays] == classes.stack_chunk]):
            yield from _elements(classes, source, found.only(chunks), np.dtype(np.int64))


def present(vm: Vm, owners: I64, offsets: I64, oops: np.ndarray) -> References:
    targets = vm.decode(oops)
    return References(owners, offsets, targets).only(np.flatnonzero(vm.in_heap(targets)))


def _elements(
    classes: Classes, source: Source, arrays: Found, oop: np.dtype
) -> Iterator[References]:
    vm, width, firsts = classes.vm, oop.itemsize, classes.base_sizes[arrays.types]
    lengths = source.gather(arrays.addresses + classes.length_offsets[arrays.types], np.uint32)
    sizes = lengths.astype(np.int64) << classes.shifts[arrays.types]
    counts = np.minimum(sizes, arrays.sizes - firsts) // width
    short = counts * (counts <= _ELEMENTS)
    for part in batches(short, _ELEMENTS):
        owners = arrays.addresses[part].repeat(short[part])
        offsets = ranges(firsts[part] // width, short[part]) * width
        yield present(vm, owners, offsets, source.gather(owners + offsets, oop))
    for index in np.flatnonzero(counts > _ELEMENTS).tolist():
        address, first, count = (int(each[index]) for each in (arrays.addresses, firsts, counts))
        for done in range(0, count, _ELEMENTS):
            offset = first + done * width
            oops = source.array(address + offset, min(_ELEMENTS, count - done), oop)
            offsets = offset + width * np.arange(len(oops))
            yield present(vm, np.full(len(oops), address), offsets, oops)
