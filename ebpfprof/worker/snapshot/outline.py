"""Adds up parts and types from the readers' lists alone, for when no holders can be found."""

import contextlib
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from ebpfprof.common.snapshots import NO_HOLDER, HeapTotals, Parts, Snapshot, TypeTotal
from ebpfprof.worker.snapshot.heap import Heap
from ebpfprof.worker.snapshot.holders import printable
from ebpfprof.worker.snapshot.memory import Gone
from ebpfprof.worker.snapshot.objects import slices, taken_by, union
from ebpfprof.worker.snapshot.spans import Spans
from ebpfprof.worker.snapshot.target import Target

_MOST_TYPES = 48


def outline(target: Target, heaps: Sequence[Heap], rss: Parts) -> Snapshot:
    """`rss` has all anonymous memory under `other`."""
    resident, stacks = target.memory.residency.anonymous, 0
    managed = union([heap.spans for heap in heaps if heap.managed])
    totals, types = [], []
    for heap in heaps:
        others = Spans.of() if heap.managed else managed
        live, own = _add_up(heap, others, resident)
        owned = ((heap.spans - others) & resident).size
        totals.append(heap_totals(heap, owned, live))
        types += own
    with contextlib.suppress(Gone):
        stacks = ((target.stacks - union([heap.spans for heap in heaps])) & resident).size
    if len(managed):
        target.problems.append("Garbage is counted as live.")
    types = sorted(types, key=lambda each: -each.bytes)[:_MOST_TYPES]
    total = rss.files + rss.shared + rss.other
    return Snapshot(total, split(rss, totals, stacks), totals, [], types, None, target.problems)


def heap_totals(heap: Heap, owned: int, live: int) -> HeapTotals:
    """From the resident bytes of its spans and of its live objects."""
    tops = [holder for holder in heap.holders if holder.parent == NO_HOLDER]
    given = sum(holder.bytes for holder in tops)
    live = min(owned, live) + given - sum(holder.untouched_bytes for holder in tops)
    count = len(heap.addresses) + sum(holder.objects for holder in tops)
    size = int(heap.sizes.sum(dtype=np.int64)) + given
    return HeapTotals(heap.name, heap.managed, count, size, live, max(owned - live, 0))


def split(rss: Parts, heaps: Sequence[HeapTotals], stacks: int) -> Parts:
    """Takes what is known out of `other`. The process runs on, so the sum may be too high."""
    known = {"stacks": stacks}
    for figure in ("live", "free"):
        for kind, managed in (("managed", True), ("native", False)):
            own = (heap for heap in heaps if heap.managed == managed)
            known[f"{kind}_{figure}"] = sum(getattr(heap, f"{figure}_bytes") for heap in own)
    left = rss.other
    for name, size in known.items():
        known[name] = min(size, left)
        left -= known[name]
    return replace(rss, **known, other=left)


def _add_up(heap: Heap, others: Spans, resident: Spans) -> tuple[int, list[TypeTotal]]:
    """The resident bytes and the types of its objects, but for those that hold other heaps."""
    live, kinds = 0, len(heap.type_table)
    counts, totals = np.zeros((2, kinds), np.int64)
    for part in slices(len(heap.addresses)):
        own = ~taken_by(others, heap.addresses[part], heap.sizes[part])
        starts, sizes, types = (
            column[part][own].astype(np.int64)
            for column in (heap.addresses, heap.sizes, heap.types)
        )
        live += int(resident.covered(starts, starts + sizes).sum())
        counts += np.bincount(types, minlength=kinds)
        totals += np.bincount(types, sizes, kinds).astype(np.int64)
    rows = zip(heap.type_table, counts.tolist(), totals.tolist(), strict=True)
    return live, [
        TypeTotal(printable(name), role, heap.managed, count, size)
        for (name, role), count, size in rows
        if count
    ]
