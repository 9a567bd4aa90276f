"""Reads a recording, saved or still being written. `query` builds on this."""

import copy
import sqlite3
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np

from ebpfprof.common.arrays import I64, U32, U64
from ebpfprof.common.collector_spec import Profile
from ebpfprof.common.errors import UserError
from ebpfprof.common.symbols import NameSource
from ebpfprof.common.units import SECOND
from ebpfprof.recording import model, series
from ebpfprof.recording.chunks import FOREVER_S, ChunkSearch, EventRows, total
from ebpfprof.recording.contents import Contents
from ebpfprof.recording.database import Database
from ebpfprof.recording.fact_table import F, FactTable
from ebpfprof.recording.facts import Birth, Gap, SwitchHistory
from ebpfprof.recording.lineage import Lineage
from ebpfprof.recording.model import Armed, Module, Process, Thread
from ebpfprof.recording.names import StringNumbers, to_columns
from ebpfprof.recording.retention import horizons
from ebpfprof.recording.runs import StoredRun, TimeSpan, as_one, gaps_of, read_runs, without_gaps
from ebpfprof.recording.schema import SPANS, require
from ebpfprof.recording.selection import Selection, profile_named
from ebpfprof.recording.stack_tables import within
from ebpfprof.recording.switched import SwitchChanges, switched_on, switched_on_for

_MOST_MOMENTS = 8
UNKNOWN = "[unknown]"
_NO_MODULE = Module(0, model.ModuleKind.NATIVE, UNKNOWN)
_NO_PROCESS = Process(0, 0, UNKNOWN, 0)
_NO_THREAD = Thread(0, 0, 0, UNKNOWN)


class Recording:
    """Stacks and events are as of the last `refresh`. Use it from one thread at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.run = model.Run(0, "", [], {}, model.Host())
        self.duration_ns = 0
        self.finished = False
        self.revision = 0
        """Changes whenever the result of a query might."""
        self.resumed = model.Resume()
        """Where the last run began."""
        self._runs: list[StoredRun] = []
        self._last_run_only, self._until_ns = False, FOREVER_S * SECOND
        self._hidden_facts = self._kept_from_s = 0
        self._source: tuple[object, ...] = (None, 0, [])
        """What the contents were read from."""
        self._database = Database(path)
        self._forget()

    def _forget(self) -> None:
        contents = self._contents = Contents()
        # A view replaces some of these with its own.
        self.processes, self.threads = contents.processes, contents.threads
        self.stacks, self.frames, self._facts = contents.stacks, contents.frames, contents.facts
        self._moments: dict[float | None, tuple[int, bool, FactTable]] = {}
        """By the duration in seconds, least recently used first."""
        self._summed: tuple[tuple[int, Selection], EventRows] | None = None
        self._lineage: tuple[int, Lineage] | None = None
        self._steps = series.Steps()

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
        """Reads what the writer has committed since the last call. False if there was nothing."""
        before = (dict(self._contents.seen), self.run, self.duration_ns, self.finished)
        with self._database.snapshot() as database:
            self._load_runs(database)
            self._contents.catch_up(database)
        changed = before != (self._contents.seen, self.run, self.duration_ns, self.finished)
        self.revision += changed
        return changed

    def refresh_runs(self) -> None:
        """Reads only the table of runs."""
        with self._database.snapshot() as database:
            self._load_runs(database)

    def latest_run(self) -> Self:
        """A view without the earlier runs, whose totals retention changes. Do not refresh it."""
        if not self.resumed.time_ns:
            return self
        view, before = copy.copy(self), self.resumed
        view.processes = {n: p for n, p in self.processes.items() if n > before.last_process}
        view.threads = {n: t for n, t in self.threads.items() if n > before.last_thread}
        view._summed, view._lineage, view._last_run_only = None, None, True
        view._hidden_facts = self._runs[-1].last_fact
        return view

    def remember(self) -> None:
        """Keeps this moment for `as_of`. The file cannot: a fact replaces its earlier versions."""
        moment = self.duration_ns, self.finished, self._facts.copy()
        self._moments[self.duration_ns / SECOND] = moment
        if len(self._moments) > _MOST_MOMENTS:
            del self._moments[next(iter(self._moments))]

    def as_of(self, duration_s: float | None) -> Self:
        """A view that ends at a remembered moment, or else the present. Do not refresh it."""
        if duration_s not in self._moments:
            return self
        moment = self._moments[duration_s] = self._moments.pop(duration_s)
        if moment[0] == self.duration_ns:
            return self
        view = copy.copy(self)
        view.duration_ns, view.finished, view._facts = moment
        view._summed, view._until_ns = None, view.duration_ns
        return view

    def without_inlining(self, module_ids: list[int]) -> Self:
        """A view in which these modules' frames are their outermost function. Do not refresh it."""
        view, table = copy.copy(self), copy.copy(self.frames)
        chosen = np.isin(table.module, module_ids)
        table.symbol_count = np.where(chosen, table.symbol_count.clip(max=1), table.symbol_count)
        view.frames = table
        return view

    @property
    def stored_string_count(self) -> int:
        return self._contents.string_count

    @property
    def _since_ns(self) -> int:
        return self.resumed.time_ns if self._last_run_only else 0

    def span(self, selection: Selection) -> tuple[int, int]:
        """The start and end of the selected time, within the recording."""
        end = self.duration_ns if selection.end_ns is None else selection.end_ns
        start = min(max(selection.start_ns or 0, 0), self.duration_ns)
        return start, max(min(end, self.duration_ns), start)

    def gaps(self, profile: str | None = None, of: list[Process] | None = None) -> list[TimeSpan]:
        """The times of which nothing is known: between runs, deleted, or never written.

        With a profile, also those in which it was collected of no process, or of none of `of`.
        """
        runs = [each for each in self._runs if profile is None or profile in each.run.profiles]
        if not (profile and (switches := self.switch_changes())):
            recorded = [run.span for run in runs]
        elif of is None:
            recorded = switched_on(runs, profile, self.processes, switches)
        else:
            recorded = switched_on_for(self._runs, profile, of, switches)
        shed = [(gap.start_ns, gap.end_ns) for gap in self.facts(Gap).values()]
        before = 0, max(self._kept_from_s * SECOND, self._since_ns)
        return gaps_of(recorded, [before, *shed], self.duration_ns)

    def processes_in(self, selection: Selection) -> list[Process]:
        """The processes that pass the filters of process and thread."""
        if not selection.threads:
            return [p for p in self.processes.values() if p.pid in (selection.pids or [p.pid])]
        owners = ((self.process_of(thread.id), thread) for thread in self.threads.values())
        return list({p.id: p for p, thread in owners if selection.admits(p, thread)}.values())

    def gaps_in(self, selection: Selection) -> list[TimeSpan]:
        """The gaps of the selected profile and processes, whatever the selected time."""
        filtered = selection.pids or selection.threads
        return self.gaps(selection.profile, self.processes_in(selection) if filtered else None)

    def recorded_in(self, selection: Selection) -> int:
        """The selected time without its gaps. Divide by this to get a rate."""
        return without_gaps(self.gaps_in(selection), *self.span(selection))

    @property
    def recorded_ns(self) -> int:
        """The duration without the gaps."""
        return without_gaps(self.gaps(), 0, self.duration_ns)

    @property
    def lineage(self) -> Lineage:
        if self._lineage is None or self._lineage[0] != self.revision:
            births = {birth.process: birth.born for birth in self.facts(Birth).values()}
            self._lineage = self.revision, Lineage(self.processes, self._runs, births)
        return self._lineage[1]

    def profiles(self) -> list[Profile]:
        """The profiles that were collected, even if they stayed empty."""
        return [profile_named(name) for name in self.run.profiles]

    def modules(self) -> list[tuple[Module, NameSource]]:
        modules = self._contents.modules.values()
        return [(module, self.frames.source_of(module.id)) for module in modules]

    def module(self, module_id: int) -> Module:
        return self._contents.modules.get(module_id, _NO_MODULE)

    def thread(self, thread_id: int) -> Thread:
        return self.threads.get(thread_id, _NO_THREAD)

    def process_of(self, thread_id: int) -> Process:
        return self.processes.get(self.thread(thread_id).process, _NO_PROCESS)

    def frames_of(self, module_id: int) -> tuple[U32, U64]:
        """The ids and addresses of a module's frames."""
        ids = np.flatnonzero(self.frames.module == module_id)
        return ids.astype(np.uint32), self.frames.address[ids]

    def overlay(self, names: model.Names) -> None:
        """Use better names from now on. The file stays as it is."""
        strings = StringNumbers()
        columns = to_columns([names], strings)
        self.frames.name(columns, np.append(0, self.frames.add_strings(strings.take_new())))
        self.revision += 1

    def facts(self, fact_type: type[F]) -> dict[str, F]:
        """The facts of one type, by key. Damaged ones are left out."""
        return self._facts.of_type(fact_type, self._hidden_facts)

    def damaged_facts(self) -> list[str]:
        """The kinds of which a fact was left out."""
        return self._facts.damaged_kinds(self._hidden_facts)

    def switch_changes(self) -> SwitchChanges:
        return {(f.process, f.collector): f.changes for f in self.facts(SwitchHistory).values()}

    def readings(self, name: str, process: int = 0) -> series.Series:
        """The times and values of a series."""
        nothing = np.zeros(0, np.int64), np.zeros(0, np.float64)
        return self.each_series(name, [process]).get(process, nothing)

    def each_series(self, name: str, processes: Iterable[int]) -> dict[int, series.Series]:
        """`readings` of those that have any. A live file is opened once for them all."""
        with self._database.snapshot() as database:
            return {p: found for p in processes if (found := series.points(database, p, name))}

    def each_steps(self, name: str, processes: Iterable[int]) -> dict[int, series.Series]:
        """`each_series` without repeated values. They are kept, so only new points are read."""
        with self._database.snapshot() as database:
            return {p: found for p in processes if (found := self._steps.of(database, p, name))}

    def latest_sum(self, name: str, processes: Iterable[int]) -> float:
        """The sum of the last value of each process's series."""
        with self._database.snapshot() as database:
            return sum(series.last_value(database, process, name) for process in processes)

    def lost(self, profile: str) -> int:
        """The records that were dropped. Each run counts its own from 0."""
        starts = [run.start_ns for run in self._runs if run.start_ns >= self._since_ns]
        with self._database.snapshot() as database:
            spans = pairwise([*starts, series.FOREVER])
            return int(sum(series.last_value(database, 0, f"lost.{profile}", *s) for s in spans))

    def latest_readings(self, process: int = 0) -> dict[str, float]:
        """The last value of each series."""
        with self._database.snapshot() as database:
            return series.last_values(database, process, self._since_ns)

    def armed(self, probe: str | None = None) -> list[Armed]:
        with self._database.snapshot() as database:
            return series.armed(database, probe, self._since_ns, self._until_ns)

    def chunks(self, selection: Selection, coarsest_s: int = SPANS[-1]) -> Iterator[EventRows]:
        """The selected events, piece by piece and in no order, from rollups up to that span."""
        start = 0 if selection.kind.level else selection.start_ns or 0
        start = max(start, self._since_ns - self._since_ns % (SPANS[-1] * SECOND))
        end = self._until_ns if selection.end_ns is None else min(selection.end_ns, self._until_ns)
        admitted = self._admitted(selection) if selection.pids or selection.threads else None
        with self._database.snapshot() as database:
            kept_from = horizons(database)
            if kept_from.get(SPANS[-1], 0) != self._kept_from_s:
                raise UserError("The daemon has just deleted old data.", "Ask again.")
            if self._database.identity != self._source[0]:
                raise UserError("The file has just been replaced.", "Ask again.")
            newest = self._contents.seen["events"]
            search = ChunkSearch(database, selection.profile, newest, kept_from)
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

    def _load_runs(self, database: sqlite3.Connection) -> None:
        runs, self._kept_from_s = read_runs(database), horizons(database).get(SPANS[-1], 0)
        if runs:
            self._runs, self.run, last = runs, as_one(runs), runs[-1]
            self.duration_ns, self.finished = last.end_ns, bool(last.finished)
            self.resumed = model.Resume(last.start_ns, last.last_process, last.last_thread)
        # Deleting old data numbers the stacks afresh. A new file may get an old one's inode.
        source = self._database.identity, self._kept_from_s, runs and self.run.started_unix_ns
        if source != self._source:
            self._source, self.revision = source, self.revision + 1
            self._forget()
