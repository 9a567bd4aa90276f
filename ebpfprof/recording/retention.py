"""Makes old data coarser while a store is written. Every total stays as it was."""

import sqlite3
from collections.abc import Iterable
from typing import NamedTuple

import msgspec
import numpy as np

from ebpfprof.common.units import SECOND
from ebpfprof.recording.blocks import pack_columns, pack_strings, unpack_columns, unpack_strings
from ebpfprof.recording.names import NameColumns, unpack_names
from ebpfprof.recording.schema import SPANS

MINUTE_S, HOUR_S = SPANS[1:]
BLOCK_COLUMNS = {"frames": 3, "stacks": 2, "strings": 0, "names": len(NameColumns._fields)}


class Retention(NamedTuple):
    """For how many seconds data is kept: by the second, by the minute, and at all."""

    seconds_for: int = HOUR_S
    minutes_for: int = 24 * HOUR_S
    age: int = 7 * 24 * HOUR_S
    size: int = 256 * 10**6


def used_bytes(database: sqlite3.Connection) -> int:
    pages, free, size = (
        int(database.execute(f"PRAGMA {name}").fetchone()[0])
        for name in ("page_count", "freelist_count", "page_size")
    )
    return (pages - free) * size


def horizons(database: sqlite3.Connection) -> dict[int, int]:
    """For a span, the second before which its chunks have been dropped."""
    rows = database.execute("SELECT * FROM horizons").fetchall()
    return dict(msgspec.convert(rows, list[tuple[int, int]]))


def drop_detail(database: sqlite3.Connection, fine: int, coarse: int, before_s: int) -> None:
    """Leaves the rollups of `coarse` seconds, and each series' last point in each of them."""
    before_s -= before_s % coarse
    if before_s <= horizons(database).get(fine, 0):
        return
    database.execute("REPLACE INTO horizons VALUES (?, ?)", (fine, before_s))
    database.execute(
        "DELETE FROM events WHERE span_s = ? AND rolled_into > 0 AND start_s < ?", (fine, before_s)
    )
    # This scans the table, so it is not done every minute.
    if before_s % (10 * MINUTE_S) == 0 or coarse == HOUR_S:
        database.execute(
            "DELETE FROM readings AS old WHERE time_ns < ?1 AND time_ns >= ?1 - ?3 AND EXISTS"
            " (SELECT 1 FROM readings WHERE process = old.process AND name = old.name"
            " AND time_ns > old.time_ns AND time_ns < (old.time_ns / ?2 + 1) * ?2)",
            (before_s * SECOND, coarse * SECOND, HOUR_S * coarse // MINUTE_S * SECOND),
        )


def sum_armed(database: sqlite3.Connection, span_s: int, now_s: int) -> None:
    """One row for each probe and process in each of the last few spans that are over."""
    span = span_s * SECOND
    over = (now_s // span_s - 1) * span
    recent = "FROM armed WHERE start_ns >= ? AND start_ns < ?"
    between = (over - 2 * span, over)
    sums = database.execute(
        f"SELECT probe, process, min(start_ns), max(end_ns), sum(armed_ns) {recent}"
        " GROUP BY probe, process, start_ns / ?",
        (*between, span),
    ).fetchall()
    database.execute(f"DELETE {recent}", between)
    database.executemany("INSERT INTO armed VALUES (?, ?, ?, ?, ?)", sums)


def last_serials(database: sqlite3.Connection) -> dict[str, int]:
    return {
        table: database.execute(f"SELECT max(serial) FROM {table}").fetchone()[0] or 0
        for table in BLOCK_COLUMNS
    }


def join_blocks(
    database: sqlite3.Connection, after: dict[str, int], totals: dict[str, int]
) -> None:
    """Joins each table's blocks after a serial, since opening a file costs mostly per block."""
    for table in BLOCK_COLUMNS:
        newer = f"FROM {table} WHERE serial > ?"
        rows = database.execute(f"SELECT serial, data {newer} ORDER BY 1", (after[table],))
        if len(blocks := dict(rows)) > 1:
            row = max(blocks), _joined(table, blocks.values()), totals.get(table)
            database.execute(f"DELETE {newer}", (after[table],))
            database.execute(f"INSERT INTO {table} VALUES (?, ?, ?)", row)


def _joined(table: str, blocks: Iterable[bytes]) -> bytes:
    if table == "strings":
        return pack_strings([text for block in blocks for text in unpack_strings(block)])
    width = BLOCK_COLUMNS[table]
    parts = [unpack_names(b) if table == "names" else unpack_columns(b, width) for b in blocks]
    columns = list(map(np.concatenate, zip(*parts, strict=True)))
    if table == "frames":  # Each block's ids are differences, from 0.
        columns[0] = np.diff(np.concatenate([part[0].cumsum() for part in parts]), prepend=0)
    return pack_columns(*columns)
