"""The radix tree from pages to extents, and the blocks in them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64, Bools, Rows, batches
from ebpfprof.worker.snapshot.memory import Memory
from ebpfprof.worker.snapshot.native.jemalloc.layout import (
    MOST_REGIONS,
    NODE_BYTES,
    PAGE,
    Bins,
    Layout,
)
from ebpfprof.worker.snapshot.spans import Spans

_LEAF_SPAN = NODE_BYTES // 8 * PAGE
_RECORD_BITS = (1 << 48) - 64
"""The rest of a leaf's entry repeats what the record says."""
_RECORD = np.dtype(
    [("bits", "i8"), ("address", "i8"), ("size", "i8"), ("links", "V40"), ("free", "u1", 64)]
)
_SLAB = 1 << 12
_CLASS_BITS = 8
_LARGEST_CLASS = 4 * 32
_MOST_LEAVES = 1 << 12


class Extents(NamedTuple):
    """In ascending order."""

    starts: I64
    ends: I64
    records: I64


def find_root(memory: Memory, slot: int) -> int | None:
    """The tree's root, if this is one of its slots: a leaf's entries say where they belong."""
    leaf = memory.word(slot)
    if leaf % 64 or not (memory.region_at(leaf) and memory.region_at(leaf + NODE_BYTES - 1)):
        return None
    for places, records in _entries(memory, leaf):
        addresses = memory.gather(records[:64] + 8)
        fitting = addresses[(addresses > PAGE) & (addresses % _LEAF_SPAN // PAGE == places[:64])]
        if len(fitting):
            return slot - 8 * (int(fitting[0]) // _LEAF_SPAN)
    return None


def _entries(memory: Memory, leaf: int) -> Iterator[tuple[I64, I64]]:
    """The indexes of those that are set, and their records."""
    resident = memory.residency.anonymous & Spans.of([(leaf, leaf + NODE_BYTES)])
    for address, words in memory.pieces(resident):
        places = np.flatnonzero(words & _RECORD_BITS)
        yield places + (address - leaf) // 8, words[places] & _RECORD_BITS


class Tree:
    def __init__(self, memory: Memory, layout: Layout, bins: Bins, root: int) -> None:
        self._memory, self._layout, self.bins, self.root = memory, layout, bins, root
        slots = memory.array(root, NODE_BYTES // 8, np.int64)
        used = np.flatnonzero((slots > 0) & (slots < _RECORD_BITS))[:_MOST_LEAVES]
        self.leaves: dict[int, int] = dict(zip(used.tolist(), slots[used].tolist(), strict=True))
        self.unused: list[Spans] = []
        """The extents that hold no block."""
        self.slabs = self.odd_slabs = self.odd_bytes = 0
        """The odd ones are those that did not agree with themselves."""

    def extents(self) -> Extents:
        """An extent's first and last pages have entries, and so have all those of a slab."""
        parts = [(np.zeros(0, np.int64), np.zeros(0, np.int64))]
        for number, leaf in self.leaves.items():
            entries = _entries(self._memory, leaf)
            parts += [(number * _LEAF_SPAN + places * PAGE, records) for places, records in entries]
        pages, records = map(np.concatenate, zip(*parts, strict=True))
        first, last = np.diff(records, prepend=0) != 0, np.diff(records, append=0) != 0
        return Extents(pages[first], pages[last] + PAGE, records[first])

    def blocks(self, extents: Extents) -> Iterator[tuple[I64, I64]]:
        """Addresses in ascending order, and sizes."""
        for part in batches(np.minimum(extents.ends - extents.starts, 8 * PAGE), 1 << 23):
            starts, ends, records = (column[part] for column in extents)
            rows = self._memory.gather(records, _RECORD)
            active = rows["bits"] >> self._layout.state_shift & self._state_mask == 0
            self.unused.append(Spans(starts[~active], ends[~active]))
            whole = (rows["address"] & -PAGE == starts) & (rows["size"] & -PAGE == ends - starts)
            self.odd_bytes += int((ends - starts)[active & ~whole].sum())
            slab = rows["bits"] & _SLAB > 0
            found = (
                self._small(rows[active & whole & slab]),
                self._large(rows[active & whole & ~slab]),
            )
            addresses, sizes = map(np.concatenate, zip(*found, strict=True))
            order = addresses.argsort(kind="stable")
            yield addresses[order], sizes[order]

    def size_at(self, address: int) -> int:
        """Of the block that starts here now, or 0."""
        memory, layout = self._memory, self._layout
        leaf = memory.word(self.root + 8 * (address // _LEAF_SPAN))
        record = leaf and memory.word(leaf + 8 * (address % _LEAF_SPAN // PAGE)) & _RECORD_BITS
        bits, start, size, free = memory.unpack("3q40x64s", record)
        if not start or bits >> layout.state_shift & self._state_mask:
            return 0
        if not bits & _SLAB:
            return max(int(size & -PAGE) - address % PAGE, 0) if start == address else 0
        number = bits >> layout.class_shift & (1 << _CLASS_BITS) - 1
        if number >= len(self.bins.sizes):
            return 0
        region, offset = divmod(address - start, size := int(self.bins.sizes[number]))
        inside = not offset and 0 <= region < self.bins.regions[number]
        return size if inside and not free[region // 8] >> region % 8 & 1 else 0

    @property
    def _state_mask(self) -> int:
        return (1 << self._layout.class_shift - self._layout.state_shift) - 1

    def _classes(self, rows: Rows) -> I64:
        classes: I64 = rows["bits"] >> self._layout.class_shift & (1 << _CLASS_BITS) - 1
        return classes

    def _small(self, rows: Rows) -> tuple[I64, I64]:
        """A slab has a bit for each of its regions, which is set if that is free."""
        bins = self.bins
        classes = self._classes(rows).clip(max=len(bins.sizes) - 1)
        regions = bins.regions[classes]
        width = int(regions.max(initial=1))
        used: Bools = np.unpackbits(~rows["free"], axis=1, count=width, bitorder="little").view(
            bool
        )
        used &= np.arange(width, dtype=np.int16) < regions.astype(np.int16)[:, None]
        fits = rows["size"] & -PAGE == bins.slab_bytes[classes]
        used[~fits] = False
        counts = np.count_nonzero(used, axis=1)
        free = rows["bits"] >> self._layout.class_shift + _CLASS_BITS & 2 * MOST_REGIONS - 1
        self.slabs += len(rows)
        self.odd_slabs += int(np.count_nonzero(~fits | (counts + free != regions)))
        self.odd_bytes += int((rows["size"][~fits] & -PAGE).sum())
        sizes = bins.sizes[classes].repeat(counts)
        places = np.flatnonzero(used) - (np.arange(len(rows)) * width).repeat(counts)
        return rows["address"].repeat(counts) + places * sizes, sizes

    def _large(self, rows: Rows) -> tuple[I64, I64]:
        """A block may start anywhere in its extent's first page, which is added for that."""
        steps = (self._classes(rows) - len(self.bins.sizes)).clip(0, _LARGEST_CLASS)
        room = (rows["size"] & -PAGE) - rows["address"] % PAGE & -PAGE
        return rows["address"], np.minimum((4 + steps % 4) * PAGE << steps // 4, room)
