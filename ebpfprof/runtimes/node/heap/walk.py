"""Finds the objects in pages, and their pointers, without a step for each object.

Every word that points to a map may start an object. It does unless an earlier object covers it.
So the walk needs no unbroken chain, and gets past the areas that V8 is allocating from.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I32, I64, U16, Bools, ranges
from ebpfprof.runtimes.node.heap.layout import TAG, Layout, is_pointer
from ebpfprof.runtimes.node.heap.maps import UNKNOWN, Maps
from ebpfprof.runtimes.node.heap.pages import PAGE_BYTES, Page
from ebpfprof.worker.snapshot.spans import Spans

PAGE_WORDS = PAGE_BYTES // 8
_HALF = 1 << 15
"""Slots from here on are noted only by their lower bits."""
_MOST_ROUNDS = 16
_COMMON = 32
"""A map with this many objects in a few pages is taken to be alive, which saves their edges."""


class Contents(NamedTuple):
    """The objects of one page."""

    page: Page
    offsets: I32
    sizes: np.ndarray
    maps: np.ndarray
    counts: np.ndarray
    """How many pointers each has."""
    slots: U16
    pointers: I64
    unexplained: int
    """The bytes that are neither objects nor marked as free."""


class Walker:
    def __init__(self, layout: Layout, maps: Maps, constants: tuple[int, int]) -> None:
        """`constants` is the range of the read-only space. Pointers into it are left out."""
        self._maps, self._constants = maps, constants
        self._free_kinds = layout.type("FILLER"), layout.type("FREE_SPACE")
        self.common_maps: set[int] = set()
        self.externals: list[I64] = [np.zeros((0, 3), np.int64)]
        """Rows of an object's tagged address and its two pointers to native blocks."""

    def small(self, pages: Sequence[Page], words: I64) -> Iterator[tuple[Contents, I64]]:
        """Also yields the address of each pointer. `words` has a row for each page, which is zero
        outside the page's area."""
        rows = np.arange(len(pages) + 1) * PAGE_WORDS
        areas = np.array([(p.start - p.address, p.end - p.address) for p in pages]) // 8
        words = words.reshape(-1)
        places = np.flatnonzero(is_pointer(words))
        pointers = words[places]
        starts, ends, maps = self._objects(words, places, pointers, *(areas.T + rows[:-1]))
        explained = np.bincount(starts // PAGE_WORDS, ends - starts, len(pages))
        kinds = self._maps.fields["kind"]
        used = ((kinds != self._free_kinds[0]) & (kinds != self._free_kinds[1]))[maps]
        starts, ends, maps = starts[used], ends[used], maps[used]

        self._note_externals(pages, words, starts, maps)
        owners, slots, own = self._owners(places, starts, ends, maps)
        own &= self._matter(pointers)
        places, pointers, narrow = places[own], pointers[own], slots[own].astype(np.uint16)
        counts = np.bincount(owners[own], minlength=len(starts)).astype(np.uint16)
        numbers = maps.astype(np.min_scalar_type(len(kinds)))
        offsets = (starts % PAGE_WORDS * 8).astype(np.int32)
        sizes = (8 * (ends - starts)).astype(np.int32)
        borders = (pairwise(each.searchsorted(rows).tolist()) for each in (starts, places))
        for row, (page, (a, b), (c, d)) in enumerate(zip(pages, *borders, strict=True)):
            unexplained = page.end - page.start - 8 * int(explained[row])
            objects = offsets[a:b], sizes[a:b], numbers[a:b], counts[a:b]
            contents = Contents(page, *objects, narrow[c:d], pointers[c:d], unexplained)
            yield contents, places[c:d] * 8 + (page.address - row * PAGE_BYTES)

    def large(self, page: Page, head: int, pieces: Iterable[I64]) -> tuple[Contents, I64]:
        """`head` is the first word. The pieces are read only if the object holds pointers."""
        self._maps.learn(np.array([head]))
        maps = self._maps.find(np.array([head]))
        maps = maps[maps != UNKNOWN]
        found, values, done = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], 0
        scanned, weak = (int(self._maps.shapes[key][maps].sum()) for key in ("scanned", "weak"))
        for words in pieces if scanned else ():
            own = (is_pointer(words) & self._matter(words))[: max(scanned - done, 0)]
            places = done + np.flatnonzero(own)
            found.append(places[weak >> places & 1 == 0])
            values.append(words[found[-1] - done])
            done += len(words)
        places, pointers, size = (
            np.concatenate(found),
            np.concatenate(values),
            page.end - page.start,
        )
        offsets, counts = (
            np.full(len(maps), n, np.int32) for n in (page.start - page.address, len(places))
        )
        slots = np.where(places < _HALF, places, places % _HALF + _HALF).astype(np.uint16)
        sizes = np.full(len(maps), size, np.min_scalar_type(-size))
        maps = maps.astype(np.min_scalar_type(len(self._maps.addresses)))
        contents = Contents(
            page, offsets, sizes, maps, counts, slots, pointers, size * (not len(maps))
        )
        return contents, page.start + 8 * places

    def _note_externals(self, pages: Sequence[Page], words: I64, starts: I64, maps: I32) -> None:
        slots = self._maps.shapes["external"]
        some = np.flatnonzero((slots > 0)[maps])
        rows, offsets = np.divmod(starts[some], PAGE_WORDS)
        objects = np.array([page.address for page in pages])[rows] + 8 * offsets + TAG
        pointers = words.take((starts[some] + slots[maps[some]])[:, None] + [0, 1], mode="clip")
        self.externals.append(np.column_stack([objects, pointers]))

    def _matter(self, pointers: I64) -> Bools:
        flags: Bools = (pointers < self._constants[0]) | (pointers >= self._constants[1])
        return flags

    def _objects(
        self, words: I64, places: I64, pointers: I64, firsts: I64, lasts: I64
    ) -> tuple[I64, I64, I32]:
        """The first word of each, the word after it, and its map."""
        for _ in range(_MOST_ROUNDS):
            maps = self._maps.find(pointers)
            candidates = np.flatnonzero(maps != UNKNOWN)
            starts, maps = places[candidates], maps[candidates]
            limits = lasts[starts // PAGE_WORDS]
            following = np.minimum(np.append(starts[1:], len(words)), limits)
            ends = self._ends(words, starts, maps)
            ends = np.where(ends > starts, ends, following)
            # Only an object that ends where another starts is trusted to cover any.
            odd = np.flatnonzero(ends != following)
            broken = (starts.take(starts.searchsorted(ends[odd]), mode="clip") != ends[odd]) | (
                ends[odd] > limits[odd]
            )
            broken = odd[broken & (ends[odd] != limits[odd])]
            breaks = ends[broken]
            ends[broken] = np.minimum(breaks, following[broken])
            real = _uncovered(starts, ends, odd)
            breaks = np.append(firsts, breaks[real[broken]])
            if not self._maps.learn(words.take(breaks, mode="clip")):
                break
        return starts[real], ends[real], maps[real]

    def _ends(self, words: I64, starts: I64, maps: I32) -> I64:
        shapes = self._maps.shapes
        sizes = shapes["header"].astype(np.int64)[maps]
        arrays = np.flatnonzero((shapes["item"] > 0)[maps])
        shape, lengths = shapes[maps[arrays]], words.take(starts[arrays] + 1, mode="clip")
        sizes[arrays] += (lengths >> shape["shift"] & shape["mask"]) * shape["item"] + 7
        ends: I64 = starts + (sizes >> 3)
        return ends

    def _owners(self, places: I64, starts: I64, ends: I64, maps: I32) -> tuple[I64, I64, Bools]:
        """For each pointer: its object, its slot, and whether it holds what it points to."""
        if not len(starts):
            return places, places, np.zeros(len(places), np.bool_)
        shapes = self._maps.shapes
        heads = np.zeros(len(places), np.int8)
        heads[places.searchsorted(starts)] = 1
        owners = heads.cumsum(dtype=np.int64) - 1
        slots = places - starts[owners]
        common = np.bincount(maps, minlength=len(shapes)) >= _COMMON
        self.common_maps.update(np.flatnonzero(common).tolist())
        scanned = np.minimum(ends - starts, shapes["scanned"][maps])
        weak = (shapes["weak"] | common)[maps]
        own = (owners >= 0) & (slots < scanned[owners]) & (weak[owners] >> slots & 1 == 0)
        return owners, slots, own


def with_new_objects(before: Contents, now: Contents) -> Contents | None:
    """The objects that were there before keep the pointers that they had. None if none is new."""

    offsets, sizes, maps, counts, slots, pointers = (
        np.append(getattr(before, name), getattr(now, name)) for name in Contents._fields[1:-1]
    )
    starts, known = offsets.astype(np.int64), len(before.offsets)
    keys, ends = starts << 32 | maps, starts + sizes
    new = ~np.isin(keys[known:], keys[:known])
    if not new.any():
        return None
    stays = Spans(starts[known:][new], ends[known:][new]).covered(starts[:known], ends[:known]) == 0
    counts = counts.astype(np.int32)
    chosen = np.flatnonzero(np.append(stays, new))
    chosen = chosen[offsets[chosen].argsort()]
    edges = ranges((counts.cumsum() - counts)[chosen], counts[chosen])
    objects = offsets[chosen], sizes[chosen], maps[chosen], counts[chosen]
    return Contents(now.page, *objects, slots[edges], pointers[edges], now.unexplained)


def _uncovered(starts: I64, ends: I64, odd: I64) -> Bools:
    """Which candidates lie in no earlier object. Only the `odd` ones may reach over others."""
    wide = odd[ends[odd] > starts.take(odd + 1, mode="clip")]
    for _ in range(_MOST_ROUNDS):
        # One that not even a false candidate covers is real, and those that it covers are false.
        sure = starts[wide] >= _reach_before(ends[wide])
        if sure.all():
            break
        wide = wide[starts[wide] >= _reach_before(ends[wide] * sure)]
    reach = np.zeros(len(starts), np.int64)
    reach[wide] = ends[wide]
    real: Bools = starts >= _reach_before(reach)
    return real


def _reach_before(ends: I64) -> I64:
    return np.maximum.accumulate(np.append(0, ends))[:-1]
