"""The pages of V8's heaps. Each starts at a multiple of 256 KB, with a header."""

from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64, ranges
from ebpfprof.runtimes.node.heap.layout import Layout
from ebpfprof.worker.snapshot.memory import Memory

PAGE_BYTES = 1 << 18
_FROM_SPACE, _TO_SPACE = 1 << 3, 1 << 4
_LARGEST_HEADER = 1 << 16
_LARGEST_PAGE = 1 << 34
_SPACE_WORDS, _HEAP_WORDS = 20, 96
_MOST_YOUNG_PAGES = 1 << 13


class Page(NamedTuple):
    address: int
    size: int
    start: int
    end: int
    """Objects lie from `start` to `end`."""
    allocated: int
    heap: int
    owner: int
    """Its space."""
    header: int
    next: int
    """The header of the space's next page."""
    flags: int
    large: bool
    """It holds one object, which never moves."""

    @property
    def young(self) -> bool:
        return bool(self.flags & (_FROM_SPACE | _TO_SPACE))

    @property
    def in_to_space(self) -> bool:
        return bool(self.flags & _TO_SPACE)


class PageFinder:
    def __init__(self, memory: Memory, layout: Layout) -> None:
        self._memory, self._fields = memory, layout.page
        self._header_words = self._fields.next + 2

    def all(self) -> list[Page]:
        """Of every isolate, in the order of their addresses."""
        memory = self._memory
        memory.refresh()
        own = (r[:2] for r in memory.regions if r.anonymous and r.private and r.writable)
        starts, ends = -(-np.array(list(own), np.int64).reshape(-1, 2).T // PAGE_BYTES)
        counts = np.where(ends - starts <= 4 * _LARGEST_PAGE // PAGE_BYTES, ends - starts, 0)
        return self.at(ranges(starts, counts) * PAGE_BYTES)

    def at(self, addresses: I64) -> list[Page]:
        """Those that start at any of the addresses."""
        fields, headers = self._fields, addresses
        if fields.has_metadata:
            flags, headers = self._rows(addresses, 2).T
        rows = self._rows(headers, self._header_words)
        if not fields.has_metadata:
            flags = rows[:, 1]
        size, start, end = rows[:, fields.size], rows[:, fields.start], rows[:, fields.end]
        large = flags & fields.large_flag != 0
        valid = (addresses < start) & (start < addresses + _LARGEST_HEADER) & (start < end)
        valid &= (end - addresses <= size) & (size <= np.where(large, _LARGEST_PAGE, PAGE_BYTES))
        valid &= ((start | end) % 8 == 0) & (rows[:, fields.heap] > 0) & (rows[:, fields.owner] > 0)
        # A page that was given back to the pool keeps its header, but is on no space's list.
        alone = np.flatnonzero(valid & ~rows[:, fields.next :].any(axis=1))
        valid[alone] = self._lists(rows[alone, fields.owner])[:, 0] == headers[alone]
        counted = rows[:, [fields.allocated, fields.heap, fields.owner]].T
        columns = addresses, size, start, end, *counted, headers, rows[:, fields.next], flags, large
        return list(map(Page._make, zip(*(each[valid].tolist() for each in columns), strict=True)))

    def spaces(self, heap: int) -> set[int]:
        """Those of a Heap, also the empty ones. Each points back to it after its vtable."""
        members = self._memory.array(heap, _HEAP_WORDS, np.int64)
        return set(members[self._memory.gather(members + 8) == heap].tolist())

    def in_use(self, space: int, known: dict[int, Page]) -> list[Page]:
        """The pages of a young space that hold objects now. `known` has pages by their headers."""
        first, _, *rest = self._lists(np.array([space]))[0].tolist()
        pages: list[Page] = []
        page = self._described(first, known)
        while page and page.owner == space and len(pages) < _MOST_YOUNG_PAGES:
            pages.append(page)
            is_current = not page.large and page.header in rest
            page = None if is_current else self._described(page.next, known)
        return pages

    def _lists(self, spaces: I64) -> I64:
        """The first and the last page of each. A semispace has its current one further on."""
        return self._rows(spaces + 8 * self._fields.list_in_space, _SPACE_WORDS)

    def _described(self, header: int, known: dict[int, Page]) -> Page | None:
        fields, memory = self._fields, self._memory
        if header <= 0:
            return None
        if not memory.region_at(header):
            memory.refresh()
        words = memory.array(header, self._header_words, np.int64).tolist()
        start, end = words[fields.start], words[fields.end]
        if (page := known.get(header)) and (page.start, page.end) == (start, end):
            return page._replace(owner=words[fields.owner], next=words[fields.next])
        if not 0 < end - start <= words[fields.size] <= _LARGEST_PAGE:
            return None
        if not memory.region_at(start):
            memory.refresh()
        return next(iter(self.at(np.array([start - start % PAGE_BYTES]))), None)

    def _rows(self, addresses: I64, words: int) -> I64:
        return self._memory.gather(addresses, f"V{8 * words}").view(np.int64).reshape(-1, words)
