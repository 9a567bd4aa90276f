"""Reads the pages of one isolate while it runs.

Old objects move only in a full collection, so they are read at leisure. Young ones move every few
milliseconds. They are copied between two collections, with the old objects' pointers to them and
the old pages that have filled meanwhile. Old pages that turn out to hold news are read again.
"""

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.runtimes.node.heap.handles import Handles
from ebpfprof.runtimes.node.heap.layout import TAG, Layout
from ebpfprof.runtimes.node.heap.maps import Maps
from ebpfprof.runtimes.node.heap.pages import PAGE_BYTES, Page, PageFinder
from ebpfprof.runtimes.node.heap.walk import PAGE_WORDS, Contents, Walker, with_new_objects
from ebpfprof.worker.snapshot.heap import Unreadable
from ebpfprof.worker.snapshot.memory import PIECE_BYTES, Memory
from ebpfprof.worker.snapshot.spans import Spans

_BATCH_PAGES = 4
_MOST_COPIED = 1 << 23
"""Of old pages. More would make it unlikely that the copy fits between two collections."""
_LARGEST_COPIED = 1 << 24
_YOUNG_ATTEMPTS = 50
_ATTEMPTS_WITH_LIST = 6
_MOST_PROBED = 256
_PASSES = 2
"""The second gets the young pages that have been filled during the first."""
_LONGEST_WAIT_S = 5.0
_POLL_S = 0.0005
_LAST_STATE = 5


class Moved(Exception):
    """A collection has moved the objects that were being read."""


class Epoch(NamedTuple):
    state: int
    """Zero outside a collection."""
    full_collections: int
    collections: int


class Capture:
    def __init__(self, memory: Memory, layout: Layout, maps: Maps, handles: Handles) -> None:
        self._memory, self._layout, self._handles = memory, layout, handles
        self._finder = PageFinder(memory, layout)
        self._spaces = self._finder.spaces(handles.heap)
        self.maps, self.walker = maps, Walker(layout, maps, handles.constants())
        self.contents: dict[int, Contents] = {}
        """By the page's address."""
        self.pages: list[Page] = []
        """Also those that hold no objects."""
        self.roots = Handles.NO_ROOTS
        self._young_slots: dict[int, tuple[I64, I64]] = {}
        """By page: the indexes and addresses of the pointers that a collection may change."""
        self._fixed = self._young = Spans.of()
        self._read_only = Spans.of(r[:2] for r in memory.regions if r.permissions[:2] == "r-")
        self._deadline = time.monotonic() + _LONGEST_WAIT_S
        self._first = self._copied = self._next_calm()

    def read(self, pages: list[Page]) -> None:
        """`pages` may be out of date."""
        self._list(pages)
        self._read_old(self._changed())
        self._deadline = time.monotonic() + _LONGEST_WAIT_S
        for attempt in range(_YOUNG_ATTEMPTS):
            epoch = self._next_calm()
            self._check_old()
            # An attempt starts just after a collection. In a large heap, the list takes too long.
            if attempt < _ATTEMPTS_WITH_LIST:
                self._list(self._finder.all())
                if sum(page.size for page in self._changed()) > _MOST_COPIED:
                    self._read_old(self._changed())
            with contextlib.suppress(Moved):
                self._read_young(epoch)
                return
        raise Unreadable("its young objects were moved during every attempt to read them")

    def read_again(self, pointers: I64) -> list[int]:
        """Adds the old objects that have come since, where pointers have found none.

        Returns the addresses of the pages that have gained any.
        """
        pointers = pointers[~self._young.holds(pointers) & ~self._read_only.holds(pointers)]
        if not len(pointers):
            return []
        self.maps.learn(self._memory.gather(np.unique(pointers)[:_MOST_PROBED] - TAG))
        found = self._finder.at(np.unique(pointers & -PAGE_BYTES))
        pages = [p for p in found if p.heap == self._handles.heap and (p.large or not p.young)]
        self.pages += pages
        gained: list[int] = []
        for batch in _batches(pages):
            for contents, _ in self._walk(batch, None):
                if self._epoch() != self._copied:
                    contents.pointers[self._young.holds(contents.pointers)] = 0
                before = self.contents.get(address := contents.page.address)
                if merged := with_new_objects(before, contents) if before else contents:
                    self.contents[address] = merged
                    gained.append(address)
        if pages or self._fixed.holds(pointers).any():
            self._check_old()
        return gained

    def _check_old(self) -> None:
        if self._epoch().full_collections != self._first.full_collections:
            raise Moved

    def _expect(self, epoch: Epoch) -> None:
        if self._epoch() != epoch:
            raise Moved

    def _epoch(self) -> Epoch:
        layout = self._layout
        epoch = Epoch(
            *self._memory.unpack(layout.gc_state_format, self._handles.heap + layout.gc_state)
        )
        if epoch.state > _LAST_STATE or epoch.full_collections > epoch.collections:
            raise Unreadable("its count of collections makes no sense")
        return epoch

    def _next_calm(self) -> Epoch:
        while (epoch := self._epoch()).state:
            if time.monotonic() > self._deadline:
                raise Unreadable("it was being collected all the time")
            time.sleep(_POLL_S)
        return epoch

    def _list(self, pages: Iterable[Page]) -> None:
        self.pages = [page for page in pages if page.heap == self._handles.heap]
        old = {page.address: page for page in self.pages if not page.young}
        self._fixed = Spans.of((page.start, page.end) for page in old.values())
        for address in self.contents.keys() - old.keys():
            del self.contents[address], self._young_slots[address]

    def _changed(self) -> list[Page]:
        """The old pages that have not been read since V8 last took free memory from them."""
        return [
            page
            for page in self.pages
            if not page.young
            if (read := self.contents.get(page.address)) is None
            or (read.page.allocated, read.page.end) != (page.allocated, page.end)
        ]

    def _read_old(self, pages: Sequence[Page]) -> None:
        for batch in _batches(pages):
            for contents, addresses in self._walk(batch, None):
                pointers = contents.pointers
                loose = np.flatnonzero(~self._fixed.holds(pointers))
                self.contents[contents.page.address] = contents
                self._young_slots[contents.page.address] = loose, addresses[loose]
            self._check_old()

    def _read_young(self, epoch: Epoch) -> None:
        """Raises `Moved` if the epoch ends before all has been copied.

        The program allocates meanwhile, so pointers are read before what they point to.
        """
        copies: list[tuple[list[Page], I64]] = []

        def copy(pages: Iterable[Page]) -> None:
            for batch in _batches([page for page in pages if page.size <= _LARGEST_COPIED]):
                copies.append((batch, self._words(batch)))
                self._expect(epoch)

        self._expect(epoch)
        slots = [addresses for _, addresses in self._young_slots.values()]
        values = self._memory.gather(np.concatenate([np.zeros(0, np.int64), *slots]))
        roots = self._handles.read()
        filling = (each.page for each in self.contents.values() if each.unexplained)
        changed = {p.address: p for p in (*self._changed(), *filling) if not p.large}
        copy(islice(changed.values(), _MOST_COPIED // PAGE_BYTES))
        known = {page.header: page for page in self.pages}
        spaces = self._spaces - {page.owner for page in self.pages if not page.young}
        spaces |= {page.owner for page in self.pages if page.in_to_space}
        young: dict[int, Page] = {}
        for _ in range(_PASSES):
            pages = (page for space in spaces for page in self._finder.in_use(space, known))
            new = {page.address: page for page in pages if page.address not in young}
            copy(new.values())
            young |= new
        self._expect(epoch)

        for address, (indexes, _) in self._young_slots.items():
            self.contents[address].pointers[indexes], values = np.split(values, [len(indexes)])
        while copies:
            self.contents |= {each.page.address: each for each, _ in self._walk(*copies.pop())}
        self.pages += young.values()
        self._young = Spans.of((p.start, p.end) for p in self.pages if p.young and not p.large)
        self.roots, self._copied = roots, epoch

    def _words(self, pages: Sequence[Page]) -> I64:
        if pages[0].large:
            return self._memory.array(
                pages[0].start, (pages[0].end - pages[0].start) // 8, np.int64
            )
        words = np.zeros((len(pages), PAGE_WORDS), np.int64)
        for row, page in zip(words, pages, strict=True):
            area = slice((page.start - page.address) // 8, (page.end - page.address) // 8)
            self._memory.read_into(row[area], page.start)
        return words

    def _walk(self, pages: Sequence[Page], words: I64 | None) -> Iterable[tuple[Contents, I64]]:
        """From the words, if they have been copied."""
        page, memory = pages[0], self._memory
        if not page.large:
            words = self._words(pages) if words is None else words
            return self.walker.small(pages, words)
        if words is not None:
            return [self.walker.large(page, int(words[0]), [words])]
        pieces = (
            each for _, each in memory.pieces(Spans.of([(page.start, page.end)]), PIECE_BYTES)
        )
        return [self.walker.large(page, memory.word(page.start), pieces)]


def _batches(pages: Sequence[Page]) -> Iterator[list[Page]]:
    """Large pages come alone."""
    yield from ([page] for page in pages if page.large)
    small = [page for page in pages if not page.large]
    for first in range(0, len(small), _BATCH_PAGES):
        yield small[first : first + _BATCH_PAGES]
