"""Walks rows of chunks, in which each header gives the place of the next."""

from collections.abc import Iterator

import numpy as np

from ebpfprof.arch import PAGE_SIZE
from ebpfprof.common.arrays import I64, Bools, ranges
from ebpfprof.worker.snapshot.memory import PIECE_BYTES, Memory
from ebpfprof.worker.snapshot.native._blocks import Blocks
from ebpfprof.worker.snapshot.native.glibc.arenas import Segment
from ebpfprof.worker.snapshot.native.glibc.layout import (
    FLAGS,
    HEADER,
    IS_MMAPPED,
    NON_MAIN_ARENA,
    PREV_INUSE,
    SMALLEST_CHUNK,
)
from ebpfprof.worker.snapshot.spans import Spans

_LARGE_CHUNK = 1 << 13
"""For chunks of this size, reading only their headers is the cheaper way."""
_READ_SINGLY = 48
_CONVINCING = 8
"""So many headers in a row are not there by chance."""
_MOST_TRIES = 4
_MOST_GAPS = 64
_SEARCHED_BYTES, _MOST_SEARCHED, _MOST_CANDIDATES = 1 << 15, 1 << 11, 256
_FENCEPOST = HEADER | PREV_INUSE
_ROW = np.dtype([("words", "i8", 4)])


def _follow(successors: I64) -> I64:
    """The chain from index 0, where each successor is a later index or else is negative.

    Python loops only over the places where the chain does not go on with the very next index.
    """
    breaks = np.flatnonzero(successors != np.arange(1, len(successors) + 1))
    targets = successors[breaks]
    onward = np.where(targets < 0, -1, breaks.searchsorted(targets)).tolist()
    passed, at = [], 0
    while at >= 0:
        passed.append(at)
        at = onward[at]
    starts = np.append(0, targets[passed[:-1]])
    return ranges(starts, breaks[passed] + 1 - starts)


class Walk:
    """Of one segment. A header counts only if the one that it leads to agrees with it."""

    def __init__(self, memory: Memory, segment: Segment) -> None:
        self._memory, self._segment = memory, segment
        self._wrong_flags = 8 | IS_MMAPPED | (NON_MAIN_ARENA if segment.main else 0)
        self._pieces_left = _MOST_SEARCHED
        self.gaps: list[tuple[int, int]] = []
        """Where no chunks could be told apart."""
        self.fence: int | None = None
        """The end of the fenceposts that closed the row early."""

    def blocks(self) -> Iterator[Blocks]:
        """Those that are marked as in use."""
        at = anchor = self._segment.start
        stop, read, failures = self._segment.stop, self._read_each, 0
        while at < stop:
            chunks, after = read(at)
            sound = self._agree(chunks.sizes, after)
            count = len(sound) if sound.all() else int(sound.argmin())
            if len(used := np.flatnonzero(after[:count, 1] & PREV_INUSE)):
                yield (blocks := Blocks(*(column[used] for column in chunks)))
                anchor = int(blocks.addresses[-_CONVINCING:][0]) - HEADER
            if count:
                passed = int(chunks.addresses[count - 1] + chunks.sizes[count - 1]) - HEADER - at
                small = count == len(sound) and passed < count * _LARGE_CHUNK
                at, read, failures = at + passed, self._read_piece if small else self._read_each, 0
            elif self._ends_at(at):
                return
            elif (failures := failures + 1) < _MOST_TRIES:
                at = self._catch_up(anchor, at)
            else:
                found = self.resume(at + HEADER) if len(self.gaps) < _MOST_GAPS else stop
                self.gaps.append((at, found))
                at, anchor, failures = found, found, 0

    def resume(self, start: int) -> int:
        """The next place from which a convincing row of chunks starts."""
        stop = self._segment.stop
        resident = self._memory.residency.anonymous & Spans.of([(start, stop)])
        for at, words in self._memory.pieces(resident, _SEARCHED_BYTES):
            self._pieces_left -= 1
            if self._pieces_left < 0:
                break
            places = np.flatnonzero(self._plausible(words[1::2]))[:_MOST_CANDIDATES]
            if len(found := self.convincing(at + places * HEADER)):
                return int(found[0])
        return stop

    def convincing(self, starts: I64) -> I64:
        """Those from which many chunks follow one another, or all that the segment has left."""
        stop, finished = self._segment.stop, []
        places, rows = starts, self._memory.gather(starts, _ROW)["words"]
        for _ in range(_CONVINCING):
            sizes = rows[:, 1] & ~FLAGS
            kept = self._plausible(rows[:, 1]) & (sizes <= stop + SMALLEST_CHUNK - places)
            starts, places, sizes = starts[kept], (places + sizes)[kept], sizes[kept]
            rows = self._memory.gather(places, _ROW)["words"]
            kept = self._agree(sizes, rows)
            last = (places >= stop) | (rows[:, 1] & ~FLAGS == HEADER) & (rows[:, 3] == _FENCEPOST)
            finished.append(starts[kept & last])
            starts, places, rows = starts[kept & ~last], places[kept & ~last], rows[kept & ~last]
        return np.sort(np.concatenate([starts, *finished]))

    def _catch_up(self, anchor: int, at: int) -> int:
        """A header may be gone because its chunk was merged. An earlier one leads past it."""
        for _ in range(_MOST_CANDIDATES):
            if anchor >= at:
                return anchor if len(self.convincing(np.array([anchor]))) else at
            head = self._memory.word(anchor + 8)
            if head < SMALLEST_CHUNK or head & self._wrong_flags:
                break
            if self._ends_at(anchor):
                return self._segment.stop
            anchor += head & ~FLAGS
        return at

    def _read_each(self, at: int) -> tuple[Blocks, np.ndarray]:
        """Some chunks from this one on, and the header that follows each."""
        places, rows = [at], [self._memory.unpack("3q", at)]
        low, high = self._segment.owned
        while at < self._segment.stop and len(places) <= _READ_SINGLY:
            if not SMALLEST_CHUNK <= (head := rows[-1][1]) < high - low or head & self._wrong_flags:
                break
            places.append(at := at + (head & ~FLAGS))
            rows.append(self._memory.unpack("3q", at))
        words = np.array(rows, np.int64)
        return Blocks(np.array(places)[:-1] + HEADER, np.diff(places), words[:-1, 2]), words[1:]

    def _read_piece(self, at: int) -> tuple[Blocks, np.ndarray]:
        """The same for small chunks. The last row is read only for a block's first word."""
        count = min(PIECE_BYTES, self._segment.stop - at + FLAGS) // HEADER + 1
        rows = self._memory.array(at, 2 * count, np.int64).reshape(-1, 2)
        places, ends = self._chain(rows)
        after = rows.take(ends, axis=0, mode="clip")
        if len(ends) and ends[-1] >= len(rows):
            after[-1] = self._memory.unpack("2q", at + int(ends[-1]) * HEADER)
        sizes, first_words = (ends - places) * HEADER, rows.reshape(-1)[2 * places + 2]
        return Blocks(at + HEADER + places * HEADER, sizes, first_words), after

    def _plausible(self, heads: I64, smallest: int = SMALLEST_CHUNK) -> Bools:
        low, high = self._segment.owned
        fits = (heads - smallest).view(np.uint64) < np.uint64(high - low)
        plausible: Bools = fits & (heads & self._wrong_flags == 0)
        return plausible

    def _chain(self, rows: np.ndarray) -> tuple[I64, I64]:
        """The places of the headers that the first one leads to, and of their successors."""
        heads = np.ascontiguousarray(rows[:-1, 1])
        places = np.flatnonzero(self._plausible(heads))
        if not len(places) or places[0]:
            return places[:0], places[:0]
        ends = places + (heads[places] >> 4)
        if (ends[:-1] == places[1:]).all():
            return places, ends
        # Most numbers that look like a header by chance have no header that leads to them.
        for _ in range(2):
            reached = np.zeros(len(rows), np.bool_)
            reached[0] = reached[ends.clip(max=len(rows) - 1)] = True
            kept = np.flatnonzero(reached[places])
            places, ends = places[kept], ends[kept]
        indexes = np.full(len(rows), -1, np.int64)
        indexes[places] = np.arange(len(places))
        chain = _follow(indexes.take(ends, mode="clip"))
        return places[chain], ends[chain]

    def _agree(self, sizes: I64, after: np.ndarray) -> Bools:
        """A free chunk's size is repeated before the next header."""
        heads = np.ascontiguousarray(after[:, 1])
        sound: Bools = (heads & PREV_INUSE > 0) | (after[:, 0] == sizes)
        return sound & self._plausible(heads, HEADER)

    def _ends_at(self, at: int) -> bool:
        """Whether the top chunk has come down to here, or fenceposts close the row."""
        _, head, _, next_head = self._memory.unpack("4q", at)
        if head & ~FLAGS == HEADER and next_head == _FENCEPOST:
            self.fence = at + 2 * HEADER
            return True
        end = at + head - PREV_INUSE
        return bool(self._segment.stop < end <= self._segment.owned[1] and end % PAGE_SIZE == 0)
