"""A recording, saved or still being written. `query` asks the questions."""

import copy
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec
import numpy as np

from ebpfprof.arrays import I64, U32, U64
from ebpfprof.errors import UserError
from ebpfprof.recording.blocks import unpack_columns, unpack_strings
from ebpfprof.recording.catalog import FrameTable, StackTree, known_part, within
from ebpfprof.recording.chunks import FOREVER_S, ChunkSearch, EventRows, total
from ebpfprof.recording.database import Database
from ebpfprof.recording.model import (
    Armed,
    Module,
    ModuleKind,
    Names,
    Process,
    Profile,
    Resume,
    Run,
    Thread,
)
from ebpfprof.recording.names import NameColumns, StringNumbers, to_columns
from ebpfprof.recording.retention import horizons
from ebpfprof.recording.schema import MAX_ID, SECOND, SPANS, require
from ebpfprof.recording.selection import Selection, profile_named
from ebpfprof.recording.vectors import Floats, with_room
from ebpfprof.symbols import NameSource

T = TypeVar("T")

UNKNOWN = "[unknown]"
_NO_MODULE = Module(0, ModuleKind.NATIVE, UNKNOWN)
_NO_PROCESS = Process(0, 0, UNKNOWN, 0)
_NO_THREAD = Thread(0, 0, 0, UNKNOWN)


class _RunRow(msgspec.Struct, array_like=True):
    id: int
    start_ns: int
    end_ns: int
    finished: int
    document: str
    last_process: int
    last_thread: int
    last_fact: int


class Recording:
    """Stacks and events are as of the last `refresh`. Use it from one thread at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.run = Run(0, "", [], {}, {})
        self.duration_ns = 0
        self.finished = False
        self.revision = 0
        """Changes whenever an answer might."""
        self.recorded_ns = 0
        """The duration, without the time between runs and what has been deleted."""
        self.resumed = Resume()
        """Where the last run began."""
        self._last_run_only = False
        self._last_old_fact = self._kept_from_s = 0
        self._database = Database(path)
        self._forget()

    def _forget(self) -> None:
        self.processes: dict[int, Process] = {}
        self.threads: dict[int, Thread] = {}
        self.stacks = StackTree()
        self.frames = FrameTable()
        self._modules: dict[int, Module] = {}
        self._facts: dict[str, dict[str, dict[str, Any]]] = {}
        self._new_facts: dict[str, dict[str, dict[str, Any]]] = {}
        self._stored_strings: I64 = np.zeros(1, np.int64)
        self.stored_string_count = 1
        self._seen: dict[str, int] = {}
        self._summed: tuple[tuple[int, Selection], EventRows] | None = None

    @classmethod
    def open(cls, path: Path | str) -> Self:
        recording = cls(Path(path))
        try:
            recording.refresh()
        except BaseException:
            recording.close()
            raise
        return recording

    def close(self) -> None:
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def refresh(self) -> bool:
        """Take in what the writer has committed since last time, and say if there was any."""
        before = (dict(self._seen), self.run, self.duration_ns, self.finished)
        with self._database.snapshot() as database:
            self._load_runs(database)
            self._load_documents(database)
            self._load_blocks(database)
            (newest,) = database.execute("SELECT max(serial) FROM events").fetchone()
            self._seen["events"] = newest or 0
        changed = before != (self._seen, self.run, self.duration_ns, self.finished)
        self.revision += changed
        return changed

    def refresh_runs(self) -> None:
        """Reads only what the runs say of themselves."""
        with self._database.snapshot() as database:
            self._load_runs(database)

    def latest_run(self) -> Self:
        """A view without the earlier runs, whose totals retention changes. Do not refresh it."""
        if not self.resumed.time_ns:
            return self
        view, before = copy.copy(self), self.resumed
        view.processes = {n: p for n, p in self.processes.items() if n > before.last_process}
        view.threads = {n: t for n, t in self.threads.items() if n > before.last_thread}
        view._facts, view._summed, view._last_run_only = self._new_facts, None, True
        view.recorded_ns = self.duration_ns - before.time_ns
        return view

    def without_inlining(self, module_ids: list[int]) -> Self:
        """A view in which these modules' frames are their outermost function. Do not refresh it."""
        view, table = copy.copy(self), copy.copy(self.frames)
        chosen = np.isin(table.module, module_ids)
        table.symbol_count = np.where(chosen, table.symbol_count.clip(max=1), table.symbol_count)
        view.frames = table
        return view

    @property
    def _since_ns(self) -> int:
        return self.resumed.time_ns if self._last_run_only else 0

    def span(self, selection: Selection) -> tuple[int, int]:
        """The start and end of the selected time, within the recording."""
        end = self.duration_ns if selection.end_ns is None else selection.end_ns
        start = min(max(selection.start_ns or 0, 0), self.duration_ns)
        return start, max(min(end, self.duration_ns), start)

    def profiles(self) -> list[Profile]:
        """Those that were collected, even if they stayed empty."""
        return [profile_named(name) for name in self.run.profiles]

    def modules(self) -> list[tuple[Module, NameSource]]:
        return [(module, self.frames.source_of(module.id)) for module in self._modules.values()]

    def module(self, module_id: int) -> Module:
        return self._modules.get(module_id, _NO_MODULE)

    def thread(self, thread_id: int) -> Thread:
        return self.threads.get(thread_id, _NO_THREAD)

    def process_of(self, thread_id: int) -> Process:
        return self.processes.get(self.thread(thread_id).process, _NO_PROCESS)

    def frames_of(self, module_id: int) -> tuple[U32, U64]:
        """The ids and addresses of a module's frames."""
        ids = np.flatnonzero(self.frames.module == module_id)
        return ids.astype(np.uint32), self.frames.address[ids]

    def overlay(self, names: Names) -> None:
        """Use better names from now on. The file stays as it is."""
        strings = StringNumbers()
        columns = to_columns([names], strings)
        self.frames.name(columns, np.append(0, self.frames.add_strings(strings.take_new())))
        self.revision += 1

    def facts(self, kind: str) -> dict[str, dict[str, Any]]:
        """By key. Their contents come from the file unchecked."""
        return dict(self._facts.get(kind, {}))

    def readings(self, name: str, process: int = 0) -> tuple[I64, Floats]:
        """The times and values of a series."""
        nothing = np.zeros(0, np.int64), np.zeros(0, np.float64)
        return self.each_series(name, [process]).get(process, nothing)

    def each_series(self, name: str, processes: Iterable[int]) -> dict[int, tuple[I64, Floats]]:
        """`readings` of those that have any. A live file is opened once for them all."""
        sql = "SELECT time_ns, value FROM readings WHERE process = ? AND name = ? ORDER BY time_ns"
        found = {}
        with self._database.snapshot() as database:
            for process in processes:
                if rows := database.execute(sql, (process, name)).fetchall():
                    times, values = zip(
                        *msgspec.convert(rows, list[tuple[int, float]]), strict=True
                    )
                    found[process] = np.array(times, np.int64), np.array(values, np.float64)
        return found

    def latest_sum(self, name: str, processes: Iterable[int]) -> float:
        """Of the last value of each process's series."""
        sql = "SELECT value FROM readings WHERE process = ? AND name = ? ORDER BY time_ns DESC"
        with self._database.snapshot() as database:
            rows = [database.execute(f"{sql} LIMIT 1", (p, name)).fetchone() for p in processes]
            return sum(msgspec.convert(row[0], float) for row in rows if row)

    def latest_readings(self, process: int = 0) -> dict[str, float]:
        """The last value of each series."""
        latest: dict[str, float] = {}
        last = (
            "SELECT name, value, time_ns FROM readings WHERE process = ? {}"
            " ORDER BY name DESC, time_ns DESC"
        )
        # One step through the index for each name, rather than a scan of every point.
        with self._database.snapshot() as database:
            row = database.execute(last.format("") + " LIMIT 1", (process,)).fetchone()
            while row:
                name, value, time = msgspec.convert(row, tuple[str, float, int])
                require(name not in latest, "the readings are out of order")
                latest[name] = value if time >= self._since_ns else np.nan
                earlier = last.format("AND name < ?") + " LIMIT 1"
                row = database.execute(earlier, (process, name)).fetchone()
        return {name: value for name, value in latest.items() if np.isfinite(value)}

    def armed(self, probe: str | None = None) -> list[Armed]:
        rows = self._rows(
            tuple[str, int, int, int, int],
            "SELECT * FROM armed WHERE ?1 IS NULL OR probe = ?1 ORDER BY start_ns",
            (probe,),
        )
        return [Armed(*row) for row in rows if row[2] >= self._since_ns]

    def chunks(self, selection: Selection, coarsest_s: int = SPANS[-1]) -> Iterator[EventRows]:
        """The selected events, piece by piece and in no order, from rollups up to that span."""
        start = 0 if selection.kind.level else selection.start_ns or 0
        start = max(start, self._since_ns - self._since_ns % (SPANS[-1] * SECOND))
        end = FOREVER_S * SECOND if selection.end_ns is None else selection.end_ns
        admitted = self._admitted(selection) if selection.pids or selection.threads else None
        with self._database.snapshot() as database:
            kept_from = horizons(database)
            if kept_from.get(SPANS[-1], 0) != self._kept_from_s:
                raise UserError("The daemon has just deleted old data.", "Ask again.")
            search = ChunkSearch(database, selection.profile, self._seen["events"], kept_from)
            for rows in search.between(start, end, coarsest_s):
                require(within(rows.stacks, self.stacks.count), "an event has no stack")
                require(within(rows.threads, 1 << 31), "an event has a bad thread")
                if self._last_run_only:
                    rows = rows.take(rows.threads > self.resumed.last_thread)
                yield rows if admitted is None else rows.take(np.isin(rows.threads, admitted))

    def summed(self, selection: Selection) -> EventRows:
        """A row for each selected thread and stack. One view asks several times, so it is kept."""
        question = (self.revision, selection._replace(lines=False, interpreter_frames=False))
        if self._summed is None or self._summed[0] != question:
            self._summed = question, total(self.chunks(selection))
        return self._summed[1]

    def _admitted(self, selection: Selection) -> I64:
        threads = self.threads.values()
        return np.array([t.id for t in threads if selection.admits(self.process_of(t.id), t)], int)

    def _rows(self, shape: type[T], sql: str, parameters: tuple[object, ...]) -> list[T]:
        with self._database.snapshot() as database:
            return [msgspec.convert(row, shape) for row in database.execute(sql, parameters)]

    def _load_runs(self, database: sqlite3.Connection) -> None:
        """Runs share one clock. Deleting old data numbers the stacks afresh."""
        if (kept_from_s := horizons(database).get(SPANS[-1], 0)) != self._kept_from_s:
            self._kept_from_s = kept_from_s
            self._forget()
        rows = database.execute("SELECT * FROM runs ORDER BY id").fetchall()
        if runs := msgspec.convert(rows, list[_RunRow]):
            last = runs[-1]
            if last.last_fact != self._last_old_fact:
                self._last_old_fact, self._new_facts = last.last_fact, {}
            self.resumed = Resume(last.start_ns, last.last_process, last.last_thread)
            self.recorded_ns = sum(
                max(run.end_ns - max(run.start_ns, kept_from_s * SECOND), 0) for run in runs
            )
            documents = [msgspec.json.decode(run.document, type=Run) for run in runs]
            self.run = msgspec.structs.replace(
                documents[-1],
                started_unix_ns=documents[-1].started_unix_ns - last.start_ns,
                profiles=list(dict.fromkeys(name for run in documents for name in run.profiles)),
            )
            self.duration_ns, self.finished = last.end_ns, bool(last.finished)
            require(
                0 <= last.start_ns <= last.end_ns < FOREVER_S * SECOND, "the run has a bad length"
            )

    def _load_documents(self, database: sqlite3.Connection) -> None:
        tables: list[tuple[str, Any, dict[int, Any]]] = [
            ("modules", Module, self._modules),
            ("processes", Process, self.processes),
            ("threads", Thread, self.threads),
        ]
        for table, record_type, records in tables:
            for (document,) in self._new_rows(database, table, "CAST(document AS BLOB)"):
                record = msgspec.json.decode(document or b"", type=record_type)
                limit = MAX_ID if record_type is Module else 1 << 31
                require(0 <= record.id < limit, f"one of the {table} has a bad id")
                records[record.id] = record
        for row in self._new_rows(database, "facts", "serial, kind, key, document"):
            serial, kind, key, document = msgspec.convert(row, tuple[int, str, str, str])
            value = msgspec.json.decode(document, type=dict[str, Any])
            self._facts.setdefault(kind, {})[key] = value
            if serial > self._last_old_fact:
                self._new_facts.setdefault(kind, {})[key] = value

    def _load_blocks(self, database: sqlite3.Connection) -> None:
        for (block,) in self._new_rows(database, "frames", "data"):
            self.frames.extend(block)
        for block, total_after in self._new_rows(database, "stacks", "data, total"):
            self.frames.reserve(self.stacks.extend(block, total_after))
        for block, total_after in self._new_rows(database, "strings", "data, total"):
            strings = unpack_strings(block)
            known = known_part(len(strings), self.stored_string_count, total_after)
            numbers = self.frames.add_strings(strings[known:])
            start, end = self.stored_string_count, self.stored_string_count + len(numbers)
            self._stored_strings = with_room(self._stored_strings, end)
            self._stored_strings[start:end] = numbers
            self.stored_string_count = end
        for (block,) in self._new_rows(database, "names", "data"):
            names = NameColumns(*unpack_columns(block, len(NameColumns._fields)))
            self.frames.name(names, self._stored_strings[: self.stored_string_count])

    def _new_rows(
        self, database: sqlite3.Connection, table: str, columns: str
    ) -> Iterator[list[Any]]:
        sql = f"SELECT serial, {columns} FROM {table} WHERE serial > ? ORDER BY serial"
        for serial, *row in database.execute(sql, (self._seen.get(table, 0),)):
            yield row
            self._seen[table] = serial
