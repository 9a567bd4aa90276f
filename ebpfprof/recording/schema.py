"""The layout of a recording file. docs/recording-format.md describes it in full."""

APPLICATION_ID = int.from_bytes(b"ePrf")
VERSION = 1

SPANS = (1, 60, 3600)
"""The seconds that a chunk of events covers: as collected, then the two rollups."""

ROOTS = 256
"""Nodes below this are the implicit roots of the stack tree: one for each `UnwindStatus`, and..."""
UNMEASURED_ROOT = 240
"""...this plus an `Unmeasured`."""

MAX_ID = 1 << 27
"""Frame and module ids index arrays, so a file may not claim larger ones."""

# AUTOINCREMENT never reuses a serial, so a reader catches up by asking for the higher ones.
_SERIAL = "serial INTEGER PRIMARY KEY AUTOINCREMENT"
_DOCUMENTS = f"({_SERIAL}, id INTEGER NOT NULL UNIQUE, document TEXT NOT NULL)"
_BLOCKS = f"({_SERIAL}, data BLOB NOT NULL, total INTEGER)"

TABLES = {
    "runs": "(id INTEGER PRIMARY KEY, start_ns INTEGER NOT NULL, end_ns INTEGER NOT NULL,"
    " finished INTEGER NOT NULL, document TEXT NOT NULL, last_process INTEGER NOT NULL,"
    " last_thread INTEGER NOT NULL, last_fact INTEGER NOT NULL)",
    "modules": _DOCUMENTS,
    "processes": _DOCUMENTS,
    "threads": _DOCUMENTS,
    "facts": f"({_SERIAL}, kind TEXT NOT NULL, key TEXT NOT NULL, document TEXT NOT NULL,"
    " UNIQUE (kind, key))",
    "frames": _BLOCKS,
    "stacks": _BLOCKS,
    "strings": _BLOCKS,
    "names": _BLOCKS,
    "events": f"({_SERIAL}, profile TEXT NOT NULL, span_s INTEGER NOT NULL,"
    " start_s INTEGER NOT NULL, rolled_into INTEGER NOT NULL DEFAULT 0, data BLOB NOT NULL)",
    "horizons": "(span_s INTEGER PRIMARY KEY, kept_from_s INTEGER NOT NULL)",
    "armed": "(probe TEXT NOT NULL, process INTEGER NOT NULL, start_ns INTEGER NOT NULL,"
    " end_ns INTEGER NOT NULL, armed_ns INTEGER NOT NULL)",
    "readings": "(process INTEGER, name TEXT, time_ns INTEGER, value REAL NOT NULL,"
    " PRIMARY KEY (process, name, time_ns)) WITHOUT ROWID",
}

CREATE = [
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
    *(f"CREATE TABLE {name} {columns}" for name, columns in TABLES.items()),
    "CREATE INDEX events_by_time ON events (profile, span_s, start_s)",
    "CREATE INDEX events_by_rollup ON events (span_s, rolled_into)",
]


Statement = tuple[str, tuple[object, ...]]
"""SQL, and its parameters."""


def insert_block(table: str, data: bytes) -> Statement:
    return f"INSERT INTO {table} (data) VALUES (?)", (data,)


class CorruptError(Exception):
    """The file breaks a rule of the format."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise CorruptError(problem)
