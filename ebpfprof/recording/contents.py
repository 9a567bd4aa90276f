"""All that a reader keeps in memory of a file, brought up to date row by row."""

import sqlite3
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.recording.array_ops import extended
from ebpfprof.recording.blocks import unpack_strings
from ebpfprof.recording.fact_table import FactTable
from ebpfprof.recording.model import Module, Process, Thread
from ebpfprof.recording.names import unpack_names
from ebpfprof.recording.schema import MAX_ID, require
from ebpfprof.recording.stack_tables import FrameTable, StackTree, known_part


class Contents:
    def __init__(self) -> None:
        self.modules: dict[int, Module] = {}
        self.processes: dict[int, Process] = {}
        self.threads: dict[int, Thread] = {}
        self.stacks = StackTree()
        self.frames = FrameTable()
        self.facts = FactTable(self.processes, self.stacks)
        self.string_count = 1
        self.seen: dict[str, int] = {}
        """The highest serial of each table."""
        self._strings: I64 = np.zeros(1, np.int64)
        """The number in `frames` of each stored string."""

    def catch_up(self, database: sqlite3.Connection) -> None:
        self._load_documents(database)
        for row in self._new_rows(database, "facts", "serial, kind, key, document"):
            self.facts.add(*msgspec.convert(row, tuple[int, str, str, str]))
        self._load_blocks(database)
        (newest,) = database.execute("SELECT max(serial) FROM events").fetchone()
        self.seen["events"] = newest or 0

    def _load_documents(self, database: sqlite3.Connection) -> None:
        tables: list[tuple[str, Any, dict[int, Any]]] = [
            ("modules", Module, self.modules),
            ("processes", Process, self.processes),
            ("threads", Thread, self.threads),
        ]
        for table, record_type, records in tables:
            for (document,) in self._new_rows(database, table, "CAST(document AS BLOB)"):
                record = msgspec.json.decode(document or b"", type=record_type)
                limit = MAX_ID if record_type is Module else 1 << 31
                require(0 <= record.id < limit, f"one of the {table} has a bad id")
                records[record.id] = record

    def _load_blocks(self, database: sqlite3.Connection) -> None:
        for (block,) in self._new_rows(database, "frames", "data"):
            self.frames.extend(block)
        for block, total_after in self._new_rows(database, "stacks", "data, total"):
            self.frames.reserve(self.stacks.extend(block, total_after))
        for block, total_after in self._new_rows(database, "strings", "data, total"):
            strings = unpack_strings(block)
            known = known_part(len(strings), self.string_count, total_after)
            numbers = self.frames.add_strings(strings[known:])
            self._strings = extended(self._strings, self.string_count, numbers)
            self.string_count += len(numbers)
        for (block,) in self._new_rows(database, "names", "data"):
            self.frames.name(unpack_names(block), self._strings[: self.string_count])

    def _new_rows(
        self, database: sqlite3.Connection, table: str, columns: str
    ) -> Iterator[list[Any]]:
        sql = f"SELECT serial, {columns} FROM {table} WHERE serial > ? ORDER BY serial"
        for serial, *row in database.execute(sql, (self.seen.get(table, 0),)):
            yield row
            self.seen[table] = serial
