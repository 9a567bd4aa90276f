"""Events in the store: a chunk per profile per second, rolled up into minutes and hours.

Every event is in exactly one chunk of a second. A rollup repeats the sums of the finer chunks that
name it in `rolled_into`. Late events simply make another chunk, and later another rollup.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64, Bools, runs
from ebpfprof.common.units import MILLISECOND, SECOND
from ebpfprof.recording.array_ops import distinct, sum_by
from ebpfprof.recording.blocks import pack_columns, unpack_table
from ebpfprof.recording.schema import SPANS, Statement, require

INSERT = "INSERT INTO events (profile, span_s, start_s, data) VALUES (?, ?, ?, ?)"
FOREVER_S = 3600 * 2_000_000
"""Later than any event, a whole number of hours, and in nanoseconds still within 63 bits."""

_GRACE_S = 10
"""How long a rollup waits for late events."""


class EventRows(NamedTuple):
    times: I64
    """Nanoseconds, rounded down to the millisecond, or to the start of a rollup."""
    threads: I64
    stacks: I64
    """Nodes of the recording's stack tree."""
    weights: I64
    counts: I64
    """How many events each row stands for."""

    @staticmethod
    def joined(parts: Iterable["EventRows"]) -> "EventRows":
        nothing = [np.zeros(0, np.int64)] * len(EventRows._fields)
        return EventRows(*map(np.concatenate, zip(nothing, *parts, strict=True)))

    def take(self, which: I64 | Bools | slice) -> "EventRows":
        return EventRows(*(column[which] for column in self))

    def nonzero(self) -> "EventRows":
        return self.take(self.weights != 0)

    def at(self, time_ns: int) -> "EventRows":
        return self._replace(times=np.full_like(self.times, time_ns))

    def summed(self) -> "EventRows":
        """One row for each thread and stack, without times."""
        keys, places = distinct(self.threads << 32 | self.stacks)
        weights = sum_by(places, self.weights, len(keys))
        counts = sum_by(places, self.counts, len(keys))
        return EventRows(np.zeros_like(keys), keys >> 32, keys & 0xFFFFFFFF, weights, counts)


def insertions(profile: str, rows: EventRows) -> Iterator[Statement]:
    """The statements that store these events, as a chunk for each second."""
    rows = rows.take(rows.times.argsort(kind="stable"))
    seconds, milliseconds = np.divmod(np.maximum(rows.times, 0) // MILLISECOND, 1000)
    for second in runs(seconds):
        data = _pack(milliseconds[second], rows.take(second))
        yield INSERT, (profile, 1, int(seconds[second.start]), data)


def total_of(chunks: Iterable[tuple[Any, ...]]) -> EventRows:
    """`total` of stored chunks. Each is a start and its data."""
    return total(_unpack(*chunk) for chunk in chunks)


def roll_up(database: sqlite3.Connection, now_s: int) -> None:
    """Sum the chunks of each minute and hour that is over."""
    for fine, coarse in pairwise(SPANS):
        over = (now_s - _GRACE_S) // coarse * coarse
        waiting = "span_s = ? AND rolled_into = 0"
        due = database.execute(
            f"SELECT DISTINCT profile, start_s / ? * ? FROM events WHERE {waiting} AND start_s < ?",
            (coarse, coarse, fine, over),
        )
        for profile, start in due.fetchall():
            members = f"{waiting} AND profile = ? AND start_s >= ? AND start_s < ?"
            which = (fine, profile, start, start + coarse)
            found = database.execute(f"SELECT start_s, data FROM events WHERE {members}", which)
            rows = total_of(found)
            rollup = database.execute(INSERT, (profile, coarse, start, _pack(rows.times, rows)))
            database.execute(
                f"UPDATE events SET rolled_into = ? WHERE {members}", (rollup.lastrowid, *which)
            )


def total(parts: Iterable[EventRows]) -> EventRows:
    """The sum for each thread and stack, without holding all the parts at once."""
    held: list[EventRows] = []
    rows, limit = 0, 1 << 21
    for part in parts:
        held.append(part)
        rows += len(part.times)
        if rows > limit:
            held = [EventRows.joined(held).summed()]
            rows = len(held[0].times)
            limit = max(limit, 2 * rows)
    return EventRows.joined(held).summed()


class ChunkSearch(NamedTuple):
    """Finds the fewest chunks of one profile that cover a time range."""

    database: sqlite3.Connection
    profile: str
    newest: int
    """Chunks with a higher serial were written after the reader last looked."""
    horizons: dict[int, int]
    """For a span, the second before which its chunks have been dropped."""

    def between(self, start_ns: int, end_ns: int, coarsest: int) -> Iterator[EventRows]:
        """Rows in the range, timed to `coarsest` seconds or better where such chunks are kept."""
        start_ns, end_ns = self._kept(start_ns), self._kept(end_ns)
        start_s, end_s = start_ns // SECOND, -(-end_ns // SECOND)
        whole = range(-(-start_ns // SECOND), end_ns // SECOND + 1)
        for chunk in self._cover(len(SPANS) - 1, start_s, end_s, whole, coarsest):
            rows = _unpack(*chunk)
            if chunk[0] < whole.start or chunk[0] + 1 >= whole.stop:
                rows = rows.take((rows.times >= start_ns) & (rows.times < end_ns))
            yield rows

    def _kept(self, time_ns: int) -> int:
        """The time, rounded down to what the chunks that are left can tell apart."""
        time_ns = min(max(time_ns, 0), FOREVER_S * SECOND)
        for fine, coarse in pairwise(SPANS):
            if time_ns < self.horizons.get(fine, 0) * SECOND:
                time_ns -= time_ns % (coarse * SECOND)
        return time_ns

    def _cover(
        self, level: int, start: int, end: int, whole: range, coarsest: int
    ) -> Iterator[tuple[int, bytes]]:
        if start >= end:
            return
        span = SPANS[level]
        if level == 0:
            yield from self._select(span, start, end)
            return
        first = -(-max(start, whole.start) // span) * span
        last = min(end, whole.stop - 1)
        if span > coarsest:
            last = min(last, self.horizons.get(SPANS[level - 1], 0))
        last -= last % span
        if first >= last:
            yield from self._cover(level - 1, start, end, whole, coarsest)
            return
        yield from self._cover(level - 1, start, first, whole, coarsest)
        yield from self._select(span, first, last)
        for finer in SPANS[:level]:
            yield from self._select_unrolled(finer, first, last)
        yield from self._cover(level - 1, last, end, whole, coarsest)

    def _select(self, span: int, start: int, end: int) -> sqlite3.Cursor:
        return self.database.execute(
            "SELECT start_s, data FROM events WHERE profile = ? AND span_s = ?"
            " AND start_s >= ? AND start_s < ? AND +serial <= ?",
            (self.profile, span, start, end, self.newest),
        )

    def _select_unrolled(self, span: int, start: int, end: int) -> Iterator[tuple[int, bytes]]:
        # A unary plus keeps SQLite off the index by time, which would visit a whole day's chunks.
        for unrolled in ("rolled_into = 0", "rolled_into > ?5"):
            yield from self.database.execute(
                f"SELECT start_s, data FROM events WHERE span_s = ?2 AND {unrolled}"
                " AND +profile = ?1 AND +start_s >= ?3 AND +start_s < ?4 AND +serial <= ?5",
                (self.profile, span, start, end, self.newest),
            )


def _pack(milliseconds: I64, rows: EventRows) -> bytes:
    return pack_columns(np.diff(milliseconds, prepend=0), *rows[1:])


def _unpack(start_s: int, data: bytes) -> EventRows:
    require(isinstance(start_s, int) and 0 <= start_s < FOREVER_S, "a chunk has a bad time")
    steps, *columns = unpack_table(data, len(EventRows._fields))
    return EventRows(steps.cumsum() * MILLISECOND + start_s * SECOND, *columns)
