"""Checks that what a reader has made of a damaged heap still keeps to the contract."""

import numpy as np

from ebpfprof.arch import ABI
from ebpfprof.common.snapshots import NO_HOLDER
from ebpfprof.worker.snapshot.heap import Heap, Unreadable
from ebpfprof.worker.snapshot.objects import slices

_LARGEST_HEADER = 64
_MOST_OVERLAP = 0.1
"""Of all bytes. Objects that were replaced while the heap was read may overlap a little."""
_MOST_ROOTS = 1 << 27


def checked(heap: Heap) -> Heap:
    if fault := _fault_in_objects(heap) or _fault_in_holders(heap):
        raise Unreadable(f"it is corrupt, or changed too much ({fault})")
    return heap


def _fault_in_objects(heap: Heap) -> str | None:
    addresses, sizes = heap.addresses, heap.sizes
    scanned = sizes if heap.scanned is None else heap.scanned
    if {len(sizes), len(scanned), len(heap.types)} != {len(addresses)}:
        return "its columns differ in length"
    if not _within(heap.types, len(heap.type_table)):
        return "a type is out of range"
    places = addresses, sizes, scanned, heap.spans.starts, heap.spans.ends
    if not all(_within(column, ABI.user_space_end + 1) for column in places):
        return "an address or a size is out of range"
    overlap = 0
    for part in slices(len(addresses)):
        gaps = np.diff(addresses[part.start : part.stop + 1])
        if (gaps < 0).any():
            return "its objects are out of order"
        beyond = sizes[part][: len(gaps)].astype(np.int64) - gaps
        overlap += int(beyond.sum(where=beyond > _LARGEST_HEADER))
    total = float(sizes.sum(dtype=np.float64))
    if total > ABI.user_space_end or overlap > _MOST_OVERLAP * total:
        return "its objects overlap"
    return None


def _fault_in_holders(heap: Heap) -> str | None:
    for roots in heap.roots:
        numbers = np.asarray(roots.numbers)
        if len(numbers) != len(roots.objects) or not _within(numbers, _MOST_ROOTS):
            return "a root is out of range"
    for number, holder in enumerate(heap.holders):
        sized = 0 <= holder.untouched_bytes <= holder.bytes < ABI.user_space_end
        if not (sized and NO_HOLDER <= holder.parent < number):
            return "a holder is out of range"
    return None


def _within(values: np.ndarray, end: int) -> bool:
    return not len(values) or 0 <= int(values.min()) <= int(values.max()) < end
