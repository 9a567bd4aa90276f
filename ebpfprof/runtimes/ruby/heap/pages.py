"""The pages of slots that CRuby's objects lie in."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ebpfprof.common.arrays import I64, Bools, ranges
from ebpfprof.runtimes.ruby.heap.layout import IMEMO_SHIFT, KIND_MASK, SMALLEST_SLOT, Kind, Layout
from ebpfprof.runtimes.ruby.heap.reading import Reader
from ebpfprof.worker.snapshot.memory import Memory
from ebpfprof.worker.snapshot.spans import Spans

_MOST_PAGES = 1 << 24
_LARGEST_SLOT = 640
_NO_INSTANCES = [Kind.IMEMO, Kind.ICLASS, Kind.ZOMBIE, Kind.CLASS, Kind.MODULE]
_HAS_CLASS = ~np.isin(np.arange(KIND_MASK + 1), _NO_INSTANCES)
_TRIES = 3
_BATCH_WORDS = 1 << 19


class Slots:
    """Some objects, with a copy of their slots."""

    def __init__(self, addresses: I64, sizes: I64, words: I64, at: I64) -> None:
        self.addresses, self.sizes, self.words, self.at = addresses, sizes, words, at

    def __len__(self) -> int:
        return len(self.addresses)

    def __getitem__(self, chosen: I64 | Bools) -> "Slots":
        return Slots(self.addresses[chosen], self.sizes[chosen], self.words, self.at[chosen])

    def word(self, index: int) -> I64:
        return self.words[self.at + index]

    def has(self, flag: int) -> Bools:
        flags: Bools = self.flags & flag != 0
        return flags

    @cached_property
    def flags(self) -> I64:
        return self.word(0)

    @cached_property
    def kinds(self) -> I64:
        return self.flags & KIND_MASK

    @cached_property
    def classes(self) -> tuple[I64, I64]:
        """The distinct classes, and each object's index among them. Zero stands for none, and
        for the singleton class that each class has."""
        classes = self.word(1) * _HAS_CLASS[self.kinds]
        ordered = np.sort(classes)
        distinct = ordered[np.flatnonzero(np.diff(ordered, prepend=ordered[:1] - 1))]
        return distinct, distinct.searchsorted(classes)

    @property
    def imemo_kinds(self) -> I64:
        return self.flags >> IMEMO_SHIFT & 0xF

    def in_use(self) -> "Slots":
        return self[np.flatnonzero((self.kinds != Kind.NONE) & (self.kinds != Kind.MOVED))]


def page_list(memory: Memory, layout: Layout, objspace: int) -> tuple[int, int]:
    """The address and the length of the array of pointers to the pages' descriptions."""
    address, count = memory.unpack("2q", objspace + 8 * layout.pages)
    return (address + 16, memory.word(address)) if layout.variable_width else (address, count)


def bodies_of(descriptions: I64, layout: Layout) -> I64:
    return descriptions[:, 4] & -layout.page_bytes


class Pages:
    def __init__(self, reader: Reader, layout: Layout, objspace: int) -> None:
        self._reader, self._layout, self._objspace = reader, layout, objspace
        listed = self._listed()
        rows = reader.structs(listed, 6)
        bodies, starts = bodies_of(rows, layout), rows[:, layout.page_start]
        sizes, counts = rows[:, 0] & 0xFFFF, _slot_counts(rows)
        self.descriptions = listed
        self._empty = bodies[(counts == 0) & (bodies > 0)]
        used = np.flatnonzero(self._are_sane(rows) & (counts > 0))
        used = used[np.unique(bodies[used], return_index=True)[1]]
        self._starts, self._sizes, self._counts = starts[used], sizes[used], counts[used]
        self._described, self._bodies = listed[used], bodies[used]
        self._confirmed = np.zeros(len(used), np.bool_)

    def __len__(self) -> int:
        return len(self._starts)

    def slot_sizes(self, addresses: I64) -> I64:
        """Zero where no slot starts."""
        page = self._starts.searchsorted(addresses, "right") - 1
        sizes = self._sizes[page]
        number, rest = np.divmod(addresses - self._starts[page], sizes)
        return np.where((page >= 0) & (rest == 0) & (number < self._counts[page]), sizes, 0)

    def are_slots(self, addresses: I64) -> Bools:
        return self.slot_sizes(addresses) > 0

    def objects_at(self, addresses: I64) -> Iterator[Slots]:
        """Those of them that are objects now, in no order."""
        sizes = self.slot_sizes(addresses)
        addresses, sizes = addresses[sizes > 0], sizes[sizes > 0]
        for which, words, at in self._reader.copies(addresses, sizes // 8):
            yield Slots(addresses[which], sizes[which], words, at).in_use()

    def objects(self) -> Iterator[Slots]:
        """All, in the order of their addresses."""
        lengths = np.full(len(self), self._layout.page_bytes // 8)
        for pages, words, at in self._reader.copies(self._bodies, lengths, _BATCH_WORDS):
            # A page's body starts with a pointer to its description.
            self._confirmed[pages] = own = words[at] == self._described[pages]
            pages, at = pages[own], at[own]
            counts = self._counts[pages]
            sizes = self._sizes[pages].repeat(counts)
            offsets = ranges(np.zeros_like(counts), counts) * sizes
            offsets += (self._starts[pages] - self._bodies[pages]).repeat(counts)
            addresses = self._bodies[pages].repeat(counts) + offsets
            yield Slots(addresses, sizes, words, at.repeat(counts) + (offsets >> 3)).in_use()

    def confirm(self) -> tuple[Spans, int]:
        """After `objects`: the pages' memory, and how many that are still listed were not read."""
        reader = self._reader
        empty = self._empty[np.isin(reader.memory.gather(self._empty), self.descriptions)]
        bodies = np.append(self._bodies[self._confirmed], empty)
        known = np.append(self._described[self._confirmed], reader.memory.gather(empty))
        missed = np.intersect1d(np.setdiff1d(self.descriptions, known), self._listed())
        # A page that was changing hands makes sense by now, and has only new objects.
        rows = reader.structs(missed, 6)
        sound = reader.memory.gather(bodies_of(rows, self._layout)) == missed
        damaged = int((~(sound & (self._are_sane(rows) | (_slot_counts(rows) == 0)))).sum())
        return Spans(bodies, bodies + self._layout.page_bytes), damaged

    def _listed(self) -> I64:
        memory = self._reader.memory
        for _ in range(_TRIES):
            address, count = before = page_list(memory, self._layout, self._objspace)
            listed = memory.array(address, min(max(count, 0), _MOST_PAGES), np.int64)
            if page_list(memory, self._layout, self._objspace) == before:
                break
        return np.unique(listed)

    def _are_sane(self, descriptions: I64) -> Bools:
        layout, sizes = self._layout, descriptions[:, 0] & 0xFFFF
        bodies, starts = bodies_of(descriptions, layout), descriptions[:, layout.page_start]
        sane: Bools = (sizes > 0) & (sizes <= _LARGEST_SLOT) & (sizes % SMALLEST_SLOT == 0)
        sane &= (bodies > 0) & (starts > bodies) & (starts % 8 == 0)
        return sane & (starts + sizes * _slot_counts(descriptions) <= bodies + layout.page_bytes)


def _slot_counts(descriptions: I64) -> I64:
    return descriptions[:, 0] >> 16 & 0xFFFF
