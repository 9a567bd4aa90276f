"""Which words of the heap are pointers. See runtime/mbitmap.go, which has had three designs."""

from enum import IntEnum

import numpy as np

from ebpfprof.common.arrays import I64, U64, Bools
from ebpfprof.runtimes.go.heap.spans import ARENA, PAGE, SpanTable
from ebpfprof.worker.snapshot.heap import Unreadable
from ebpfprof.worker.snapshot.memory import Memory

LARGEST_SMALL = 512
"""Up to this size, an object's bitmap fits in one word, and the object has no header."""
_ARENA_WORDS = ARENA // 8
_BITMAP_BYTES = _MARK_BYTES = 128
_ARENA_NUMBERS = (1 << 47) // ARENA, 0
"""Of address 0: on x86-64, and elsewhere."""
_FIELDS_SEARCHED = 64


class Design(IntEnum):
    """The values are the offsets of `spans` in `heapArena`, which follow any bitmap."""

    TWO_BITS = _ARENA_WORDS // 4
    """Up to Go 1.19: a pointer bit for each word, and one that is clear after the last pointer."""
    ONE_BIT = _ARENA_WORDS // 8 + _ARENA_WORDS // 512
    """Go 1.20 and 1.21."""
    HEADERS = 0
    """Small objects have a bitmap at the end of their span. Others have a pointer to their type."""


def find_arenas(memory: Memory, all_spans: int, table: SpanTable) -> tuple[int, Design]:
    """The address of the pointer to arena 0. The right one leads from a page back to its span."""
    fields = memory.array(all_spans, _FIELDS_SEARCHED, np.int64)
    some = slice(None, None, 1 + len(table.starts) // 8)
    starts, records = table.starts[some], table.records[some]
    for field in fields[(fields > 1 << 32) & (fields < 1 << 56) & (fields % 4096 == 0)].tolist():
        for origin in (field + 8 * number for number in _ARENA_NUMBERS):
            entries = memory.gather(origin + starts // ARENA * 8) + starts % ARENA // PAGE * 8
            for design in Design:
                if 2 * (memory.gather(entries + design.value) == records).sum() > len(records):
                    return origin, design
    raise Unreadable("its table of arenas was not found")


class Bitmaps:
    def __init__(self, memory: Memory, arenas: int, design: Design, table: SpanTable) -> None:
        self._memory, self._arenas, self.design = memory, arenas, design
        # The Green Tea collector keeps its marks after the bitmap, so fewer objects fit.
        marked = table.scanned & (table.sizes >= 16) & (table.sizes <= LARGEST_SMALL)
        fullest = (table.slots * table.sizes)[marked].max(initial=0)
        self._mark_bytes = _MARK_BYTES * int(fullest <= PAGE - _BITMAP_BYTES - _MARK_BYTES)

    def headers(self, table: SpanTable) -> Bools:
        """The spans whose objects start with a pointer to their type."""
        flags: Bools = table.scanned & ~table.large & (table.sizes > LARGEST_SMALL)
        return flags & (self.design == Design.HEADERS)

    def are_pointers(self, start: int, words: I64, chosen: I64, sizes: I64) -> Bools:
        """For some words of whole pages in one arena, and the sizes of their objects.

        Those of an object that has a type of its own may all be pointers.
        """
        if self.design == Design.HEADERS:
            places = (chosen >> 10 << 13) + self._in_page(sizes) + (chosen >> 3 & 127)
            bits = words.view(np.uint8)[places] >> (chosen & 7) | (sizes > LARGEST_SMALL)
        else:
            shift = 2 if self.design == Design.TWO_BITS else 3
            address = self._memory.word(self._arenas + start // ARENA * 8)
            bitmap = self._memory.array(address + (start % ARENA >> 3 + shift), len(words) >> shift)
            bits = bitmap[chosen >> shift] >> (chosen & (1 << shift) - 1)
        flags: Bools = bits & 1 == 1
        return flags

    def masks(self, addresses: I64, sizes: I64) -> U64:
        """The bitmaps of small objects."""
        if self.design == Design.HEADERS:
            bitmaps = addresses - addresses % PAGE + self._in_page(sizes)
            masks = self._bits(bitmaps, addresses % PAGE // 8)
        else:
            arenas, which = np.unique(addresses // ARENA, return_inverse=True)
            bitmaps = self._memory.gather(self._arenas + 8 * arenas)[which]
            read = self._bits if self.design == Design.ONE_BIT else self._nibbles
            masks = read(bitmaps, addresses % ARENA // 8)
        own: U64 = masks & ~np.uint64(0) >> (64 - sizes // 8).astype(np.uint64)
        return own

    def _in_page(self, sizes: I64) -> I64:
        return PAGE - _BITMAP_BYTES - self._mark_bytes * (sizes >= 16)

    def _bits(self, bitmaps: I64, words: I64) -> U64:
        rows = self._memory.gather(bitmaps + words // 8, "V9").view(np.uint8)
        return _from_bit(rows.reshape(-1, 9), words % 8)

    def _nibbles(self, bitmaps: I64, words: I64) -> U64:
        rows = self._memory.gather(bitmaps + words // 4, "V18").view(np.uint8).reshape(-1, 18)
        even, odd = rows[:, ::2], rows[:, 1::2]
        pointers = _from_bit(even & 15 | odd << 4, words % 4)
        more = _from_bit(even >> 4 | odd & 0xF0, words % 4)
        masks: U64 = pointers & more & ~(more + np.uint64(1))
        return masks


def _from_bit(rows: np.ndarray, firsts: I64) -> U64:
    """64 bits of each row of nine bytes."""
    low, shifts = np.ascontiguousarray(rows[:, :8]).view(np.uint64)[:, 0], firsts.astype(np.uint64)
    bits: U64 = (
        low >> shifts | rows[:, 8].astype(np.uint64) << np.uint64(1) << np.uint64(63) - shifts
    )
    return bits
