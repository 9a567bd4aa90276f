"""The recording of a daemon: it goes on after a restart, and stays within an age and a size."""

import contextlib
import fcntl
import os
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from ebpfprof.common import text
from ebpfprof.common.errors import UserError
from ebpfprof.common.units import SECOND
from ebpfprof.recording import chunks, compaction, model, retention
from ebpfprof.recording.batch import Batch
from ebpfprof.recording.destination import cannot_write
from ebpfprof.recording.facts import Gap, Notice
from ebpfprof.recording.file_tracker import beside
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.retention import HOUR_S, MINUTE_S, Retention
from ebpfprof.recording.schema import SPANS, CorruptError
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.writer import Writer, connect

MAX_RUN_ENTRIES = 2_000_000
"""Limits stack keys and nodes together, about 30 bytes each. Frames are fewer than nodes."""
MAX_RUN_DOCUMENTS = 100_000
MAX_UNWRITTEN_ROWS = 20_000
_TARGET_SHARE = 0.6
_LOCK_WAIT_S = 8
_RETRY_S = 5
_UNKNOWN_PROCESS = 2**31 - 1
_RUNS = "SELECT count(*), max(end_ns) FROM runs"
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_DISPENSABLE = ("INTO events", "INTO readings", "INTO armed", "UPDATE runs SET end_ns")


class Store(Writer):
    """A failed write is reported, never raised."""

    def __init__(
        self, path: Path, keep: Retention, warn: Callable[[str], None], *, force: bool = False
    ) -> None:
        self._keep = keep
        self._lock = _lock(path) if path.is_file() else None
        self._resuming = self._lock is not None and not force and path.stat().st_size > 0
        self.resume = model.Resume()
        super().__init__(path, warn, force=force or self._lock is not None)
        if not self._resuming:
            replaced, self._lock = self._lock, _lock(path)
            if replaced is not None:
                os.close(replaced)
        self._frame_base = self._module_base = np.uint32(0)
        self._joined: dict[int, dict[str, int]] = {}
        self._now_s = self._retained_s = self.resume.time_ns // SECOND
        self._oldest_s = self._retry_s = 0
        self._now_ns = self._written_ns = self.resume.time_ns
        self._failed_s: int | None = None
        self._as_written: tuple[object, object] | None = None
        """The file's stamp and its runs, when we last wrote."""
        self._abandoned = self._damaged = False

    def make_room(self) -> None:
        """Applies the age and the size, and closes what the last run left open."""
        if self._resuming:
            try:
                self._shrink()
            except (sqlite3.Error, CorruptError) as error:
                self._warn(f"Old data could not be deleted from {self._path}: {error}.")
            with Recording.open(self._path) as earlier:
                self._batch = Batch(earlier.stacks.count, earlier.stored_string_count)
                self._frame_base = np.uint32(np.flatnonzero(earlier.frames.module).max(initial=0))
                self._module_base = np.uint32(max((m.id for m, _ in earlier.modules()), default=0))
                self._close_run(earlier)
        self._joined = dict.fromkeys(SPANS[1:], retention.last_serials(self._database))
        self._oldest_s = self._first_second()

    def write(self, record: model.Record) -> None:
        frames, modules = self._frame_base, self._module_base
        match record:
            case model.Module():
                record = replace(record, id=record.id + int(modules))
            case model.Frames():
                record = replace(record, ids=record.ids + frames, modules=record.modules + modules)
            case model.Names():
                module = record.module + int(modules)
                record = replace(record, module=module, frames=record.frames + frames)
            case model.Stacks():
                record = replace(record, frames=record.frames + frames)
            case model.Progress():
                self._now_ns = record.time_ns
                if self._abandoned:
                    record = model.Progress(record.time_ns, finished=True)
        super().write(record)
        if not isinstance(record, model.Progress) or self._abandoned:
            return
        if self._now_s // MINUTE_S > self._retained_s // MINUTE_S:
            # What fails for want of room is tried again a minute later.
            with contextlib.suppress(sqlite3.Error):
                if self._failed_s is None:
                    self._apply_retention()
            self._retained_s = self._now_s
        self._as_written = None
        with contextlib.suppress(sqlite3.Error):
            self._as_written = self._file.stamp(), self._database.execute(_RUNS).fetchone()

    def close(self) -> None:
        self._retry_s = 0
        super().close()
        self._unlock()

    def discard(self) -> None:
        if self._resuming:
            self._pending = []
            self.close()
        else:
            super().discard()
            self._unlock()

    def _unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _open(self, force: bool) -> sqlite3.Connection:
        if not self._resuming:
            return super()._open(force)
        with Recording(self._path) as earlier:
            earlier.refresh_runs()
            if earlier.run.command not in ("system", ""):
                raise UserError(
                    f"{text.printable(str(self._path))} was not recorded by `ebpfprof system`.",
                    "Choose another name with -o, or add --force to replace it.",
                )
        database = connect(self._path)
        if earlier.run.command:
            process, thread = database.execute(
                "SELECT max(max(last_process), (SELECT coalesce(max(id), 0) FROM processes"
                " WHERE id < ?)), max(max(last_thread), (SELECT coalesce(max(id), 0) FROM threads))"
                " FROM runs",
                (_UNKNOWN_PROCESS,),
            ).fetchone()
            start_ns, origin = earlier.duration_ns + 1, earlier.run.started_unix_ns
            self.resume = model.Resume(start_ns, process, thread, origin).at(time.time_ns())
        return database

    def _check_file(self) -> None:
        """The store must be under its name, where the next run and every reader look for it."""
        if self._abandoned:
            return
        file, name = self._file, text.printable(str(self._path))
        if self._is_overwritten():
            self._abandon_damaged("was overwritten")
        elif file.was_deleted():
            # Whoever did that wants the room, which is free once this run has closed the file.
            with contextlib.suppress(OSError):
                file.remove_side_files()
                file.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._abandon_damaged("was deleted")
        elif loss := self._describe_loss():
            if not self._vacate_path():
                self._restore(beside(file.path, "rescued"), loss)
                self._abandon(f"Another program is writing {name}.")
            elif self._restore(file.path, loss):
                self._as_written = None
                self._unlock()
                with contextlib.suppress(UserError):  # if it is gone again, we will notice
                    self._lock = _lock(file.path)
            elif file.in_place:
                self.wants_new_run = self._abandoned = True  # Closing it empties the log into it.
            else:
                self._abandon("What it held is lost.")
        elif not file.in_place:
            moved = text.printable(str(file.current()))
            self._abandon(f"{name} was moved to {moved}, which keeps all that was recorded.")
            self._vacate_path()

    def _is_overwritten(self) -> bool:
        """Detects `cp` or `>` onto the file. `touch` and another's checkpoint do no damage."""
        if self._as_written is None or self._as_written[0] == self._file.stamp():
            return False
        try:
            self._database.execute("PRAGMA shrink_memory")
            runs = self._database.execute(_RUNS).fetchone()
            check = self._database.execute("PRAGMA quick_check").fetchone()
        except sqlite3.Error:
            return True
        return (runs, check) != (self._as_written[1], ("ok",))

    def _vacate_path(self) -> bool:
        """Sets aside another file that has the store's name, unless somebody is writing it."""
        file = self._file
        with contextlib.suppress(OSError):
            if not file.in_place and file.path.stat().st_size:
                with open(file.path, "rb") as occupant:
                    if not _try_lock(occupant.fileno()):
                        return False
                aside = text.printable(str(file.rename_occupant()))
                self._warn(f"The file that took the store's name is now {aside}.")
        return True

    def _abandon_damaged(self, how: str) -> None:
        self._damaged, kept = True, ""
        # Under another name, SQLite does not write its log into it at the end.
        with contextlib.suppress(OSError):
            if self._file.in_place:
                kept = f" The file is now {self._file.rename_occupant()}."
        self._abandon(text.printable(f"{self._path} {how}, so what it held is lost.{kept}"))

    def _abandon(self, why: str) -> None:
        self._abandoned = self.wants_new_run = True
        self._warn(why if self._closed else f"{why} A new store is started.")

    def _leave_wal(self) -> None:
        if self._damaged:
            self.ended_at = None
        super()._leave_wal()

    def _first_second(self) -> int:
        (first,) = self._database.execute("SELECT min(start_s) FROM events").fetchone()
        return self._now_s if first is None else int(first)

    def _shrink(self) -> None:
        database, keep = self._database, self._keep
        before_s = self._now_s - keep.age if self._first_second() < self._now_s - keep.age else 0
        # Above nine tenths, or the new run would have to end at once.
        limit = 0.9 * keep.size
        for _ in range(5):
            if (used := retention.used_bytes(database)) > limit:
                share = 1 - _TARGET_SHARE * keep.size / used
                before_s = max(before_s, compaction.time_after_share(database, share))
            if not before_s:
                break
            with Recording.open(self._path) as recording, database:
                database.execute("BEGIN IMMEDIATE")
                compaction.cut(database, recording, before_s)
            database.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE)")
            before_s = 0

    def _close_run(self, earlier: Recording) -> None:
        """Ends the earlier run's processes, and counts their live blocks as no longer watched."""
        end = earlier.duration_ns
        for process in earlier.processes.values():
            if process.end_ns is None:
                super().write(replace(process, end_ns=max(end, process.start_ns)))
        for level, left in model.LEFT_PROFILES.items():
            live = earlier.summed(Selection(level)).nonzero().at(end)
            live.counts[:] = 0
            self._pending += chunks.insertions(left, live)
            self._pending += chunks.insertions(level, live._replace(weights=-live.weights))

    def _commit(self) -> None:
        if self._damaged:
            self._batch.drain()
            self._pending = []
            return
        if self._now_s < self._retry_s:
            self._pending += self._batch.drain()
            return
        try:
            super()._commit()
        except UserError as error:
            if getattr(error.__cause__, "sqlite_errorcode", 0) & 0xFF in _DAMAGE:
                self._abandon_damaged("is damaged")
                return
            if self._failed_s is None:
                self._failed_s = self._now_s
                self._warn(f"{error.cause} Collection goes on, and is written when there is room.")
            self._retry_s = self._now_s + _RETRY_S
            self._drop_unwritten()
            # Once it has been copied into the file, the log's own space is used again.
            with contextlib.suppress(sqlite3.Error):
                self._database.execute("PRAGMA wal_checkpoint(PASSIVE)")
        else:
            self._written_ns = self._now_ns
            if self._failed_s is not None:
                self._failed_s = None
                self._warn(f"{self._path} is being written again.")

    def _drop_unwritten(self) -> None:
        """Drops events once too many wait. Stacks and names stay: later events need them."""
        rows = [row for row in self._pending if any(mark in row[0] for mark in _DISPENSABLE)]
        if len(rows) <= MAX_UNWRITTEN_ROWS or self._failed_s is None:
            return
        dropped = set(map(id, rows))
        self._pending = [row for row in self._pending if id(row) not in dropped]
        # Without its changes, a level would be wrong for the rest of the run.
        for level in model.LEFT_PROFILES:
            changes = [row[1][2:] for row in rows if row[0] == chunks.INSERT and row[1][0] == level]
            summed = chunks.total_of(changes).at(self._now_s * SECOND)
            self._pending += chunks.insertions(level, summed)
        notice = (
            f"Nothing was kept of the {text.duration((self._now_s - self._failed_s) * SECOND)} "
            f"from second {self._failed_s:,} on, because the store could not be written. "
            "Give it more room, or lower retention.size."
        )
        super().write(Notice(notice).record("store", self._failed_s))
        super().write(Gap(self._written_ns, self._now_ns).record(self._written_ns))

    def _apply_retention(self) -> None:
        database, keep, now_s = self._database, self._keep, self._now_s
        joined = dict(self._joined)
        with database:
            database.execute("BEGIN IMMEDIATE")
            for span in (MINUTE_S, HOUR_S):
                if now_s // span > self._retained_s // span:
                    retention.sum_armed(database, span, now_s)
                    retention.join_blocks(database, joined[span], self._batch.totals)
                    joined[span] = retention.last_serials(database)
            # Detail goes first when the store is too large.
            crowded = retention.used_bytes(database) > keep.size
            seconds_for, minutes_for = (0, 0) if crowded else (keep.seconds_for, keep.minutes_for)
            minutes_for = max(minutes_for, seconds_for)  # a second's chunk names its minute's
            retention.drop_detail(database, 1, MINUTE_S, now_s - max(seconds_for, MINUTE_S))
            retention.drop_detail(database, MINUTE_S, HOUR_S, now_s - max(minutes_for, HOUR_S))
        self._joined = joined
        (documents,) = database.execute(
            "SELECT (SELECT count(*) FROM threads WHERE id > ?)"
            " + (SELECT count(*) FROM modules WHERE id > ?)",
            (self.resume.last_thread, int(self._module_base)),
        ).fetchone()
        self.wants_new_run = now_s >= self.resume.time_ns // SECOND + MINUTE_S and (
            retention.used_bytes(database) > keep.size
            or now_s - self._oldest_s > keep.age + max(keep.age // 7, HOUR_S)
            or self._batch.entries > MAX_RUN_ENTRIES
            or documents > MAX_RUN_DOCUMENTS
        )


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _lock(path: Path) -> int:
    """Close it after the database: closing any descriptor of a file drops SQLite's locks."""
    try:
        fd = os.open(path, os.O_RDWR)
    except OSError as error:
        raise cannot_write(path, error) from error
    # The writer of a daemon that was just killed needs a moment to close the file.
    deadline = time.monotonic() + _LOCK_WAIT_S
    while not _try_lock(fd):
        if time.monotonic() > deadline:
            os.close(fd)
            raise UserError(
                f"Another `ebpfprof system` is writing {text.printable(str(path))}.",
                "Stop that one, or choose another file with -o.",
            )
        time.sleep(0.05)
    return fd
