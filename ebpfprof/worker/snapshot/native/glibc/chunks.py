"""Walks rows of chunks, in which each header gives the place of the next."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ebpfprof.arch import PAGE_SIZE
from ebpfprof.common.arrays import I64, Bools, ranges
from ebpfprof.worker.snapshot.memory import PIECE_BYTES, Memory
from ebpfprof.worker.snapshot.native.glibc.arenas import Segment
from ebpfprof.worker.snapshot.native.glibc.layout import (
    FLAGS,
    HEADER,
    IS_MMAPPED,
    NON_MAIN_ARENA,
    PREV_INUSE,
    SMALLEST_CHUNK,
)

_LARGE_CHUNK = 1 << 15
"""After such a chunk, reading only the next header is likely to be the cheaper way."""
_CONVINCING = 8
"""So many headers in a row are not there by chance."""
_MOST_GAPS = 256


class Blocks(NamedTuple):
    addresses: I64
    sizes: I64
    first_words: I64


def follow(successors: I64, first: int) -> I64:
    """The chain from `first`, where each successor is a later index or else is negative.

    Python loops only over the places where the chain does not go on with the very next index.
    """
    breaks = np.flatnonzero(successors != np.arange(1, len(successors) + 1))
    targets = successors[breaks]
    onward = np.where(targets < 0, -1, breaks.searchsorted(targets)).tolist()
    passed, at = [], int(breaks.searchsorted(first))
    while at >= 0:
        passed.append(at)
        at = onward[at]
    starts = np.append(first, targets[passed[:-1]])
    return ranges(starts, breaks[passed] + 1 - starts)


class Walk:
    """Of one segment. A header counts only if the one that it leads to agrees with it."""

    def __init__(self, memory: Memory, segment: Segment) -> None:
        self._memory, self._segment = memory, segment
        self._wrong_flags = 8 | IS_MMAPPED | (NON_MAIN_ARENA if segment.main else 0)
        self.gaps: list[tuple[int, int]] = []
        """Where no chunks could be told apart."""
        self.fence: int | None = None
        """The end of the fenceposts that closed the row early."""

    def blocks(self) -> Iterator[Blocks]:
        """Those that are marked as in use."""
        at, stop, length = self._segment.start, self._segment.stop, PIECE_BYTES
        retried = None
        while at < stop:
            rows = self._rows(at, length)
            chunks = self._chain(at, rows)
            sizes = rows[chunks, 1] & ~FLAGS
            after = self._rows_at(at, rows, chunks + sizes // HEADER)
            sound = self._agree(at + chunks * HEADER, sizes, after)
            count = len(chunks) if sound.all() else int(sound.argmin())
            used = np.flatnonzero(after[:count, 1] & PREV_INUSE)
            places = chunks[used] + 1
            yield Blocks(at + places * HEADER, sizes[used], rows[places, 0])
            if count:
                at += int(chunks[count - 1]) * HEADER + int(sizes[count - 1])
                length = PAGE_SIZE if sizes[:count].mean() > _LARGE_CHUNK else PIECE_BYTES
            elif self._ends_at(at):
                return
            elif retried != at:
                retried = at
            else:
                found = self._resume(at + HEADER) if len(self.gaps) < _MOST_GAPS else stop
                self.gaps.append((at, found))
                at = found

    def _rows(self, at: int, length: int) -> np.ndarray:
        """Pairs of words. One more is read than may be a header, for a block's first word."""
        count = min(length, self._segment.stop - at + FLAGS) // HEADER + 1
        return self._memory.array(at, 2 * count, np.int64).reshape(-1, 2)

    def _rows_at(self, at: int, rows: np.ndarray, places: I64) -> np.ndarray:
        """Only the last place may lie beyond the rows."""
        found = rows.take(places, axis=0, mode="clip")
        if len(places) and places[-1] >= len(rows):
            found[-1] = self._memory.unpack("2q", at + int(places[-1]) * HEADER)
        return found

    def _plausible(self, heads: I64, smallest: int = SMALLEST_CHUNK) -> Bools:
        low, high = self._segment.owned
        fits = (heads - smallest).view(np.uint64) < np.uint64(high - low)
        plausible: Bools = fits & (heads & self._wrong_flags == 0)
        return plausible

    def _candidates(self, rows: np.ndarray) -> tuple[I64, I64]:
        """The places that look like headers, and those that they lead to."""
        heads = np.ascontiguousarray(rows[:-1, 1])
        places = np.flatnonzero(self._plausible(heads))
        return places, places + (heads[places] >> 4)

    def _chain(self, at: int, rows: np.ndarray) -> I64:
        places, ends = self._candidates(rows)
        if not len(places) or places[0]:
            return places[:0]
        if (ends[:-1] == places[1:]).all():
            return places
        # Most numbers that look like a header by chance have no header that leads to them.
        for _ in range(2):
            reached = np.zeros(len(rows), np.bool_)
            reached[0] = reached[ends.clip(max=len(rows) - 1)] = True
            kept = np.flatnonzero(reached[places])
            places, ends = places[kept], ends[kept]
        return places[follow(_indexes(places, ends, len(rows)), 0)]

    def _agree(self, addresses: I64, sizes: I64, after: np.ndarray) -> Bools:
        heads = np.ascontiguousarray(after[:, 1])
        sound: Bools = self._plausible(heads, HEADER) & (
            (heads & PREV_INUSE > 0) | (after[:, 0] == sizes)
        )
        # Only the top chunk reaches past the start of the top chunk.
        sound[-1:] &= addresses[-1:] + sizes[-1:] <= self._segment.stop + SMALLEST_CHUNK
        return sound

    def _ends_at(self, at: int) -> bool:
        """Whether the top chunk has come down to here, or fenceposts close the row."""
        _, head, _, next_head = self._memory.unpack("4q", at)
        size = head & ~FLAGS
        if size == HEADER and next_head == HEADER | PREV_INUSE:
            self.fence = at + 2 * HEADER
            return True
        inside = SMALLEST_CHUNK <= size <= self._segment.owned[1] - at
        return bool(inside and head & FLAGS == PREV_INUSE and (at + size) % PAGE_SIZE == 0)

    def _resume(self, start: int) -> int:
        """The next place from which a convincing row of chunks starts."""
        stop, length = self._segment.stop, PIECE_BYTES // 8
        for at in range(start, stop, length // 2):
            rows = self._rows(at, length)
            places, ends = self._candidates(rows)
            successors = np.append(_indexes(places, ends, len(rows)), -1)
            # A chain that leaves the piece is followed further by single reads.
            last, steps = np.arange(len(places)), np.zeros(len(places), np.int64)
            for _ in range(_CONVINCING):
                steps += (onward := successors[last] >= 0)
                last = np.where(onward, successors[last], last)
            hopeful = (steps == _CONVINCING) | (ends[last] >= len(rows) - 1)
            for place in places[hopeful][: _CONVINCING * 4].tolist():
                if self.convincing(at + place * HEADER):
                    return int(at + place * HEADER)
        return stop

    def convincing(self, at: int) -> bool:
        for _ in range(_CONVINCING):
            head = self._memory.word(at + 8)
            if head & self._wrong_flags or (size := head & ~FLAGS) < SMALLEST_CHUNK:
                return False
            at += size
            previous, *heads = self._memory.unpack("4q", at)
            if at > self._segment.stop + SMALLEST_CHUNK or not (heads[0] & 1 or previous == size):
                return False
            if at >= self._segment.stop or (heads[0] | 1) == heads[2] == HEADER | PREV_INUSE:
                break
        return True


def _indexes(places: I64, wanted: I64, count: int) -> I64:
    """Where among the places, which are below `count - 1`, each wanted one is; or else -1."""
    table = np.full(count, -1, np.int64)
    table[places] = np.arange(len(places))
    return table.take(wanted, mode="clip")
