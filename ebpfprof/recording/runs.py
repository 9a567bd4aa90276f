"""The runs of a recording. A daemon's store has several, on one clock."""

import sqlite3
from collections.abc import Iterable
from itertools import chain

import msgspec

from ebpfprof.common.units import SECOND
from ebpfprof.recording.chunks import FOREVER_S
from ebpfprof.recording.model import Run
from ebpfprof.recording.schema import require

TimeSpan = tuple[int, int]
"""A start and an end."""


class StoredRun(msgspec.Struct, array_like=True):
    run: Run
    start_ns: int
    end_ns: int
    finished: int
    last_process: int
    last_thread: int
    last_fact: int
    """These three are the highest ids and the highest serial before the run."""

    @property
    def span(self) -> TimeSpan:
        return self.start_ns, self.end_ns


def read_runs(database: sqlite3.Connection) -> list[StoredRun]:
    columns = ", ".join(StoredRun.__struct_fields__[1:])
    rows = database.execute(f"SELECT CAST(document AS BLOB), {columns} FROM runs ORDER BY id")
    decoded = [(msgspec.json.decode(document or b"", type=Run), *rest) for document, *rest in rows]
    runs = msgspec.convert(decoded, list[StoredRun])
    for last in runs[-1:]:
        require(0 <= last.start_ns <= last.end_ns < FOREVER_S * SECOND, "the run has a bad length")
    return runs


def as_one(runs: list[StoredRun]) -> Run:
    """The last run, with the start of the first and the profiles of all."""
    last, profiles = runs[-1], dict.fromkeys(name for each in runs for name in each.run.profiles)
    origin = last.run.started_unix_ns - last.start_ns
    return msgspec.structs.replace(last.run, started_unix_ns=origin, profiles=list(profiles))


def gaps_of(recorded: list[TimeSpan], missing: list[TimeSpan], end_ns: int) -> list[TimeSpan]:
    """The times before `end_ns` that were not recorded, or are missing all the same."""
    borders = [0, *chain.from_iterable(_united(recorded)), end_ns]
    gaps = [*zip(borders[::2], borders[1::2], strict=True), *missing]
    return _united((max(start, 0), min(end, end_ns)) for start, end in gaps)


def _united(spans: Iterable[TimeSpan]) -> list[TimeSpan]:
    """The same times, in order and apart."""
    united: list[TimeSpan] = []
    for start, end in sorted(spans):
        if united and start <= united[-1][1]:
            united[-1] = united[-1][0], max(end, united[-1][1])
        elif start < end:
            united.append((start, end))
    return united


def without_gaps(gaps: list[TimeSpan], start: int, end: int) -> int:
    return end - start - sum(max(min(to, end) - max(since, start), 0) for since, to in gaps)
