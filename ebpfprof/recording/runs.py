"""The runs of a recording. A daemon's store has several, on one clock."""

import sqlite3
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from ebpfprof.common.units import SECOND
from ebpfprof.recording.chunks import FOREVER_S
from ebpfprof.recording.model import Resume, Run, RunSettings
from ebpfprof.recording.schema import require


class _Row(msgspec.Struct, array_like=True):
    id: int
    start_ns: int
    end_ns: int
    finished: int
    document: str
    last_process: int
    last_thread: int
    last_fact: int


TimeSpan = tuple[int, int]
"""A start and an end."""


class RunSpan(NamedTuple):
    start_ns: int
    end_ns: int
    last_process: int
    """The highest id before it."""
    profiles: list[str]
    settings: RunSettings


class Runs(NamedTuple):
    run: Run
    """The last one, with the start of the first and the profiles of all."""
    duration_ns: int
    finished: bool
    spans: list[RunSpan]
    resumed: Resume
    last_old_fact: int
    """The serial of the last fact before the last run."""


def read_runs(database: sqlite3.Connection) -> Runs | None:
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
    resumed = Resume(last.start_ns, last.last_process, last.last_thread)
    spans = [
        RunSpan(row.start_ns, row.end_ns, row.last_process, document.profiles, document.settings)
        for row, document in zip(rows, documents, strict=True)
    ]
    return Runs(run, last.end_ns, bool(last.finished), spans, resumed, last.last_fact)


def gaps_of(runs: Sequence[RunSpan], missing: Iterable[TimeSpan], end_ns: int) -> list[TimeSpan]:
    """The times before `end_ns` that are in no run, or are missing from one. In order and apart."""
    ends, starts = [0, *(run.end_ns for run in runs)], [*(run.start_ns for run in runs), end_ns]
    gaps: list[TimeSpan] = []
    for start, end in sorted([*zip(ends, starts, strict=True), *missing]):
        start, end = max(start, 0), min(end, end_ns)
        if gaps and start <= gaps[-1][1]:
            gaps[-1] = gaps[-1][0], max(end, gaps[-1][1])
        elif start < end:
            gaps.append((start, end))
    return gaps


def without_gaps(gaps: list[TimeSpan], start: int, end: int) -> int:
    return end - start - sum(max(min(to, end) - max(since, start), 0) for since, to in gaps)
