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
_TRIES = 3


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
        self._reader, self._layout = reader, layout
        for _ in range(_TRIES):
            address, count = before = page_list(reader.memory, layout, objspace)
            listed = reader.memory.array(address, min(max(count, 0), _MOST_PAGES), np.int64)
            if page_list(reader.memory, layout, objspace) == before:
                break
        listed = np.unique(listed)
        rows = reader.structs(listed, 6)
        bodies, starts = bodies_of(rows, layout), rows[:, layout.page_start]
        sizes, counts = rows[:, 0] & 0xFFFF, rows[:, 0] >> 16 & 0xFFFF
        sane = (sizes >= SMALLEST_SLOT) & (sizes <= _LARGEST_SLOT) & (sizes % SMALLEST_SLOT == 0)
        sane &= (starts > bodies) & (starts % 8 == 0)
        sane &= starts + sizes * counts <= bodies + layout.page_bytes
        # A page's body starts with a pointer to its description.
        own = reader.memory.gather(bodies) == listed
        self.unread = count - int((own & (sane | (counts == 0))).sum())
        """Pages that are damaged, or were freed just now."""
        self.descriptions = listed[own]
        self.spans = Spans(bodies[own], bodies[own] + layout.page_bytes)
        used = np.flatnonzero(own & sane & (counts > 0))
        used = used[starts[used].argsort()]
        self._starts, self._sizes, self._counts = starts[used], sizes[used], counts[used]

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
        lengths = self._sizes * self._counts // 8
        for pages, words, at in self._reader.copies(self._starts, lengths):
            counts = self._counts[pages]
            sizes = self._sizes[pages].repeat(counts)
            offsets = ranges(np.zeros_like(counts), counts) * sizes
            addresses = self._starts[pages].repeat(counts) + offsets
            yield Slots(addresses, sizes, words, at.repeat(counts) + (offsets >> 3)).in_use()
