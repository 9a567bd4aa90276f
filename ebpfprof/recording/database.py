"""Read-only access to a recording's file, which may be live, abandoned, damaged or hostile."""

import os
import sqlite3
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec

from ebpfprof.common.errors import UserError
from ebpfprof.common.text import printable
from ebpfprof.recording import schema
from ebpfprof.recording.blocks import MAX_BLOCK_BYTES
from ebpfprof.recording.file_tracker import Identity, identity

_NEEDS_SIDE_FILES = (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY)


class Database:
    def __init__(self, path: Path) -> None:
        self._name = printable(str(path))
        self._path = path.absolute()
        self._immutable = False
        self.identity: Identity | None = None
        """The device and inode that the path led to at the last connection."""
        self._connection: sqlite3.Connection | None = None
        self._cleanup = ExitStack()
        self._check_file()

    @contextmanager
    def snapshot(self) -> Iterator[sqlite3.Connection]:
        """One consistent view. Whatever is wrong with the file leaves here as a `UserError`."""
        try:
            connection = self._connection = self._connection or self._connect()
            live = True
            try:
                connection.execute("BEGIN")
                self._check_format(connection)
                live = connection.execute("PRAGMA journal_mode").fetchone()[0] == "wal"
                yield connection
            finally:
                connection.rollback()
                # The writer cannot leave WAL mode while any other connection is open.
                if live:
                    self._disconnect()
        except (sqlite3.Error, schema.CorruptError, msgspec.DecodeError, UnicodeError) as error:
            raise self._explain(error) from error

    def close(self) -> None:
        self._disconnect()
        self._cleanup.close()

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _check_file(self) -> None:
        # Not by opening it: closing any descriptor would drop the locks of a writer in our process.
        try:
            mode = self._path.stat().st_mode
        except FileNotFoundError:
            raise UserError(
                f"{self._name} does not exist.",
                "Give the path of a recording; `ebpfprof attach PID` makes one.",
            ) from None
        except OSError as error:
            raise UserError(
                f"Cannot read {self._name}: {error.strerror}.",
                "Check the path and who may read it.",
            ) from error
        if not stat.S_ISREG(mode):
            raise self._no_recording()
        if not os.access(self._path, os.R_OK, effective_ids=True):
            raise UserError(
                f"Cannot read {self._name}: permission denied.",
                "A recording is private to the user who made it: ask them for a copy, or use sudo.",
            )

    def _connect(self) -> sqlite3.Connection:
        self._check_file()
        try:
            return self._open()
        except sqlite3.Error as error:
            if error.sqlite_errorcode & 0xFF not in _NEEDS_SIDE_FILES:
                raise
        # An unfinished file in a folder where SQLite cannot make the index of its log.
        self._check_file()
        if os.path.exists(f"{self._path}-wal"):
            self._copy_with_log()
        else:
            self._immutable = True
        return self._open()

    def _open(self) -> sqlite3.Connection:
        self.identity = identity(self._path)
        uri = f"{self._path.as_uri()}?mode=ro&immutable={self._immutable:d}"
        connection = sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)
        try:
            connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_BLOCK_BYTES)
            connection.execute("PRAGMA trusted_schema = OFF")
            connection.execute("PRAGMA cell_size_check = ON")
            connection.execute("PRAGMA schema_version")
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    def _copy_with_log(self) -> None:
        import shutil
        import tempfile

        try:
            copy = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory())) / "recording"
            for suffix in ("", "-wal"):
                shutil.copyfile(f"{self._path}{suffix}", f"{copy}{suffix}")
        except OSError as error:
            raise UserError(
                f"Cannot recover the unfinished recording {self._name}: {error.strerror}.",
                "Copy it and its -wal file to a folder that you can write to.",
            ) from error
        self._path = copy

    def _check_format(self, connection: sqlite3.Connection) -> None:
        if connection.execute("PRAGMA application_id").fetchone()[0] != schema.APPLICATION_ID:
            raise self._no_recording()
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > schema.VERSION:
            raise UserError(
                f"{self._name} is from a newer ebpfprof: it has format {version},"
                f" and this one reads up to {schema.VERSION}.",
                "Upgrade ebpfprof to read it.",
            )
        # A view or a generated column under one of our names could compute for ever.
        found = dict(connection.execute("SELECT name, sql FROM sqlite_master WHERE type = 'table'"))
        for name, columns in schema.TABLES.items():
            expected = f"CREATE TABLE {name} {columns}"
            schema.require(found.get(name) == expected, f"the table {name} is missing or altered")

    def _no_recording(self) -> UserError:
        return UserError(
            f"{self._name} is not an ebpfprof recording.",
            "Give a file that `ebpfprof attach` or `ebpfprof run` wrote.",
        )

    def _explain(self, error: Exception) -> UserError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_NOTADB:
            return self._no_recording()
        if code == sqlite3.SQLITE_BUSY:
            return UserError(f"{self._name} is locked by another program.", "Try again later.")
        return UserError(
            f"{self._name} is damaged: {printable(str(error))[:200]}.",
            "If it is a copy, copy it again, with its -wal file if it has one; else record again.",
        )
