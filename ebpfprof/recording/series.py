"""Reads what is not kept in memory: time series, and when probes were armed."""

import math
import sqlite3

import msgspec
import numpy as np

from ebpfprof.common.arrays import F64, I64
from ebpfprof.recording.model import Armed
from ebpfprof.recording.schema import require

Series = tuple[I64, F64]
"""Times and values."""

FOREVER = 2**63 - 1

_POINTS = (
    "SELECT time_ns, value FROM readings WHERE process = ? AND name = ? AND time_ns > ?"
    " ORDER BY time_ns"
)
_LAST_POINT = (
    "SELECT value FROM readings WHERE process = ? AND name = ? AND time_ns >= ? AND time_ns < ?"
    " ORDER BY time_ns DESC LIMIT 1"
)
_LAST_OF_LAST_NAME = (
    "SELECT name, value, time_ns FROM readings WHERE process = ? AND name < ?"
    " ORDER BY name DESC, time_ns DESC LIMIT 1"
)


def points(
    database: sqlite3.Connection, process: int, name: str, after_ns: int = -FOREVER
) -> Series | None:
    if not (rows := database.execute(_POINTS, (process, name, after_ns)).fetchall()):
        return None
    times, values = zip(*msgspec.convert(rows, list[tuple[int, float]]), strict=True)
    return np.array(times, np.int64), np.array(values, np.float64)


class Steps:
    """The points at which series changed their values. Each point is read once."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, str], tuple[int, Series]] = {}
        """By process and name: the time of the last point that was read, and the steps."""

    def of(self, database: sqlite3.Connection, process: int, name: str) -> Series | None:
        read_ns, steps = self._known.get((process, name), (-FOREVER, None))
        if new := points(database, process, name, read_ns):
            times, values = new
            changed = values != np.append(steps[1][-1] if steps else np.nan, values[:-1])
            if not steps:
                steps = times[changed], values[changed]
            elif changed.any():
                steps = np.append(steps[0], times[changed]), np.append(steps[1], values[changed])
            self._known[process, name] = int(times[-1]), steps
        return steps


def last_value(
    database: sqlite3.Connection, process: int, name: str, start_ns: int = 0, end_ns: int = FOREVER
) -> float:
    """0 if the series has no point in that time."""
    row = database.execute(_LAST_POINT, (process, name, start_ns, end_ns)).fetchone()
    value = msgspec.convert(row[0], float) if row else 0
    return value if math.isfinite(value) else 0


def last_values(database: sqlite3.Connection, process: int, since_ns: int) -> dict[str, float]:
    """The last value of each series that has a point from that time on."""
    latest: dict[str, float] = {}
    # One step through the index for each name, rather than a scan of every point.
    name: str | bytes = b""  # SQLite sorts a blob after any text.
    while row := database.execute(_LAST_OF_LAST_NAME, (process, name)).fetchone():
        name, value, time = msgspec.convert(row, tuple[str, float, int])
        require(name not in latest, "the readings are out of order")
        latest[name] = value if time >= since_ns else math.nan
    return {name: value for name, value in latest.items() if math.isfinite(value)}


def armed(
    database: sqlite3.Connection, probe: str | None, start_ns: int, end_ns: int
) -> list[Armed]:
    sql = "SELECT * FROM armed WHERE ?1 IS NULL OR probe = ?1 ORDER BY start_ns"
    rows = database.execute(sql, (probe,)).fetchall()
    found = (Armed(*row) for row in msgspec.convert(rows, list[tuple[str, int, int, int, int]]))
    return [interval for interval in found if start_ns <= interval.start_ns < end_ns]
