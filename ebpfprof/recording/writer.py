"""Stores records in a new recording, as they come."""

import math
import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from ebpfprof.common.errors import UserError
from ebpfprof.common.text import printable
from ebpfprof.common.units import SECOND
from ebpfprof.recording import chunks, model, schema
from ebpfprof.recording.batch import Batch
from ebpfprof.recording.destination import Destination, delete_database
from ebpfprof.recording.file_tracker import FileTracker, beside

_DOCUMENT_TABLES = {model.Module: "modules", model.Process: "processes", model.Thread: "threads"}
_THIS_RUN = "WHERE id = (SELECT max(id) FROM runs)"
_PROGRESS = f"UPDATE runs SET end_ns = ?, finished = ? {_THIS_RUN}"
_NEW_RUN = (
    "INSERT INTO runs VALUES"
    " (NULL, ?1, ?1, 0, ?4, ?2, ?3, (SELECT coalesce(max(serial), 0) FROM facts))"
)
_MAX_HELD_VALUES = 1 << 18
_CHECKPOINT_EVERY_S = 10
_WAIT_FOR_READERS_S = 3
_RESTORE_EVERY_S = 10


class Writer:
    """Everything up to the last `Progress` survives kill -9 and a full disk.

    After a failed commit the rows are kept, and the next `Progress` tries them again. A file
    that is deleted meanwhile is written afresh, whole, at the next `Progress`.
    """

    resume = model.Resume()
    wants_new_run = False
    """Set by a daemon's store, which can delete old stacks or start a file only between runs."""

    def __init__(
        self, path: Path, warn: Callable[[str], None] = lambda _: None, *, force: bool = False
    ) -> None:
        self._path, self._warn = path, warn
        self.ended_at: Path | None = None
        """Where the file was when it was closed, if anywhere."""
        self._restore_s = 0
        self._batch = Batch()
        self._pending: list[schema.Statement] = []
        self._now_s = 0
        self._checkpoint_s = 0
        self._failed = False
        self._closed = False
        self._run_began = False
        self._destination: Destination | None = None
        try:
            self._database = self._open(force)
        except sqlite3.Error as error:
            self._restore_replaced()
            raise self._explain(error, kept=False) from error
        self._file = FileTracker(path)

    def make_room(self) -> None:
        """Call it before the first record. A new file has no old data to delete."""

    def write(self, record: model.Record) -> None:
        match record:
            case model.Run() if self._run_began:
                self._queue(f"UPDATE runs SET document = ? {_THIS_RUN}", _json(record))
            case model.Run():
                self._run_began = True
                resume = self.resume = self.resume.at(record.started_unix_ns)
                begins = resume.time_ns, resume.last_process, resume.last_thread
                self._queue(_NEW_RUN, *begins, _json(record))
                self._commit()
            case model.Progress():
                self._queue(_PROGRESS, record.time_ns, record.finished)
                self._now_s = record.time_ns // SECOND
                self._check_file()
                self._commit()
                self._delete_replaced()
            case model.Module() | model.Process() | model.Thread():
                table = _DOCUMENT_TABLES[type(record)]
                self._queue(f"REPLACE INTO {table} VALUES (NULL, ?, ?)", record.id, _json(record))
            case model.FactRecord():
                document = record.document.decode()
                if record.stack_keys is not None:
                    self._pending += self._batch.drain()
                    stacks = self._batch.nodes_of(record.stack_keys)
                    document = _json(msgspec.json.decode(document) | {"stacks": stacks})
                row = (record.kind, record.key, document)
                self._queue("REPLACE INTO facts VALUES (NULL, ?, ?, ?)", *row)
            case model.Armed():
                fields = msgspec.structs.astuple(record)
                self._queue("INSERT INTO armed VALUES (?, ?, ?, ?, ?)", *fields)
            case model.Readings():
                for name, value in record.values.items():
                    if math.isfinite(value):
                        point = (record.process, name, record.time_ns, value)
                        self._queue("REPLACE INTO readings VALUES (?, ?, ?, ?)", *point)
            case _:
                self._batch.add(record)
                if self._batch.held > _MAX_HELD_VALUES:
                    self._pending += self._batch.drain()

    def close(self) -> None:
        """Commit what is left and make the recording one plain file."""
        if self._closed:
            return
        self._closed = True
        already_reported = self._failed
        try:
            self._restore_s = 0
            self._check_file()
            self._commit()
        except UserError:
            if not already_reported:
                raise
        finally:
            self.ended_at = self._file.current()
            self._leave_wal()
            if self.ended_at not in (None, self._file.path):
                self._leave_wal_where_moved()
            self._disconnect()
            self._delete_replaced()

    def discard(self) -> None:
        """Remove the file of a run that never began, and bring back the one that it replaced."""
        if not self._closed:
            self._closed = True
            self._disconnect()
            self._restore_replaced()

    def _open(self, force: bool) -> sqlite3.Connection:
        self._destination = Destination(self._path, force=force)
        return connect(self._path, create=True)

    def _disconnect(self) -> None:
        self._database.close()
        self._file.close()

    def _check_file(self) -> None:
        """Restores a lost file. A moved one is written where it is, and no other is overwritten."""
        file = self._file
        if self._now_s < self._restore_s or not (loss := self._describe_loss()):
            return
        taken = os.path.lexists(file.path) and not file.in_place
        target = beside(file.path, "rescued") if taken else file.path
        if not self._restore(target, loss):
            self._restore_s = self._now_s + _RESTORE_EVERY_S

    def _describe_loss(self) -> str | None:
        name, file = printable(str(self._path)), self._file
        if file.has_lost_its_log():
            return f"The -wal or -shm file of {name} was deleted"
        if file.current():
            return None
        return f"{name} was {'replaced' if os.path.lexists(file.path) else 'deleted'}"

    def _restore(self, target: Path, loss: str) -> bool:
        """Goes on in a copy of all that our connection can still read."""
        copy = beside(target, "new")
        try:
            target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            copy.touch(0o600, exist_ok=False)
            with closing(sqlite3.connect(copy)) as new:
                self._database.backup(new)
            self._file.remove_side_files()
            os.replace(copy, target)
            database, file = connect(target), FileTracker(target)
        except (OSError, sqlite3.Error) as error:
            delete_database(copy)
            why = error.strerror if isinstance(error, OSError) else error
            self._warn(f"{loss} while it was written, and cannot be written afresh: {why}.")
            return False
        self._disconnect()
        self._database, self._file = database, file
        self._warn(
            f"{loss} while it was written. Nothing is lost: all that was recorded is in a new"
            f" file, {printable(str(target))}."
        )
        return True

    def _delete_replaced(self) -> None:
        if self._destination:
            self._destination.keep()

    def _restore_replaced(self) -> None:
        if self._destination:
            self._destination.undo()

    def _queue(self, sql: str, *parameters: object) -> None:
        self._pending.append((sql, parameters))

    def _commit(self) -> None:
        self._pending += self._batch.drain()
        try:
            with self._database:
                self._database.execute("BEGIN IMMEDIATE")
                for statement in self._pending:
                    self._database.execute(*statement)
                chunks.roll_up(self._database, self._now_s)
        except sqlite3.Error as error:
            self._failed = True
            raise self._explain(error, kept=True) from error
        self._pending, self._failed = [], False
        if self._now_s >= self._checkpoint_s:
            # So that a copy of the main file alone, without its log, is never far behind.
            self._checkpoint_s = self._now_s + _CHECKPOINT_EVERY_S
            with suppress(sqlite3.Error):
                self._database.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def _leave_wal(self) -> None:
        """If this fails the log stays, and the recording is as readable as after kill -9."""
        deadline = time.monotonic() + _WAIT_FOR_READERS_S
        while self.ended_at and time.monotonic() < deadline:
            try:
                self._database.execute("PRAGMA journal_mode = DELETE")
                return
            except sqlite3.Error as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                    return
                time.sleep(0.01)

    def _leave_wal_where_moved(self) -> None:
        """Under its old name SQLite empties the log, but will not change the file's mode."""
        self._database.close()
        with suppress(sqlite3.Error):
            self._database = sqlite3.connect(f"{self.ended_at}", isolation_level=None)
            self._leave_wal()

    def _explain(self, error: sqlite3.Error, *, kept: bool) -> UserError:
        # SQLite reports a full disk as an I/O error when it cannot grow its shared-memory file.
        full = error.sqlite_errorcode in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)
        cause = "the disk is full" if full else str(error)
        remedy = "Free some space, or choose another disk with -o."
        return UserError(
            f"Cannot write {printable(str(self._path))}: {cause}.",
            f"{remedy} What was recorded until now can still be read." if kept else remedy,
        )


def connect(path: Path, *, create: bool = False) -> sqlite3.Connection:
    database = sqlite3.connect(path.absolute(), isolation_level=None, check_same_thread=False)
    try:
        if create:
            # An empty file has nothing to lose, and each sync would delay the start.
            database.execute("PRAGMA synchronous = OFF")
            database.execute("PRAGMA auto_vacuum = INCREMENTAL")
            database.executescript(";".join(["BEGIN", *schema.CREATE, "COMMIT"]))
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA synchronous = NORMAL")
        database.execute("PRAGMA cache_size = -512")
        # The first read makes the log, which fails once somebody has moved the file.
        database.execute("PRAGMA schema_version").fetchone()
    except sqlite3.Error:
        database.close()
        raise
    return database


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
