"""What the runs of a recording say of themselves. A daemon's store has several, on one clock."""

import sqlite3
from typing import NamedTuple

import msgspec

from ebpfprof.recording.chunks import FOREVER_S
from ebpfprof.recording.model import Resume, Run
from ebpfprof.recording.schema import SECOND, require


class _Row(msgspec.Struct, array_like=True):
    id: int
    start_ns: int
    end_ns: int
    finished: int
    document: str
    last_process: int
    last_thread: int
    last_fact: int


class Runs(NamedTuple):
    run: Run
    """The last one, with the start of the first and the profiles of all."""
    duration_ns: int
    recorded_ns: int
    finished: bool
    starts_ns: list[int]
    resumed: Resume
    last_old_fact: int
    """The serial of the last fact before the last run."""


def read_runs(database: sqlite3.Connection, kept_from_s: int) -> Runs | None:
    """None until the first has begun."""
    rows = msgspec.convert(
        database.execute("SELECT * FROM runs ORDER BY id").fetchall(), list[_Row]
    )
    if not rows:
        return None
    last, documents = rows[-1], [msgspec.json.decode(row.document, type=Run) for row in rows]
    require(0 <= last.start_ns <= last.end_ns < FOREVER_S * SECOND, "the run has a bad length")
    run = msgspec.structs.replace(
        documents[-1],
        started_unix_ns=documents[-1].started_unix_ns - last.start_ns,
        profiles=list(dict.fromkeys(name for each in documents for name in each.profiles)),
    )
    recorded = sum(max(row.end_ns - max(row.start_ns, kept_from_s * SECOND), 0) for row in rows)
    resumed = Resume(last.start_ns, last.last_process, last.last_thread)
    starts = [row.start_ns for row in rows]
    return Runs(run, last.end_ns, recorded, bool(last.finished), starts, resumed, last.last_fact)
