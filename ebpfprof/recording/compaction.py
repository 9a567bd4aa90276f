"""Deletes a store's oldest data, and the stacks, frames and names that only it needed.

The rest is numbered afresh, so this happens between two runs, in one transaction.
"""

import json
import sqlite3

import numpy as np

from ebpfprof.common.arrays import I64, U32, ranges
from ebpfprof.common.units import SECOND
from ebpfprof.recording import chunks
from ebpfprof.recording.blocks import pack_columns, pack_strings, unpack_table
from ebpfprof.recording.chunks import EventRows
from ebpfprof.recording.model import PROFILES
from ebpfprof.recording.names import NameColumns, StringNumbers
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.retention import BLOCK_COLUMNS, HOUR_S, horizons
from ebpfprof.recording.schema import ROOTS, insert_block, require
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.stack_tables import FrameTable, within

_BLOCK_ROWS = 1 << 18


def time_after_share(database: sqlite3.Connection, share: float) -> int:
    """The second before which this share of the events' bytes lies."""
    sizes = "SELECT start_s, sum(length(data)) FROM events GROUP BY 1 ORDER BY 1"
    if not (rows := database.execute(sizes).fetchall()):
        return 0
    starts, lengths = np.array(rows, np.int64).T
    return int(starts[lengths.cumsum().searchsorted(share * lengths.sum())]) + 1


def cut(database: sqlite3.Connection, recording: Recording, before_s: int) -> None:
    """`recording` shows the file as it is. A rollup that begins before the time goes whole."""
    before_s = _drop_events(database, recording, before_s)
    _drop_documents(database, before_s * SECOND)
    nodes = _keep_used_stacks(database, recording)
    frame_of_node = recording.stacks.frame[nodes[ROOTS:]]
    frames = np.unique(frame_of_node).astype(np.int64)
    for table in BLOCK_COLUMNS:
        database.execute(f"DELETE FROM {table}")
    parents = nodes.searchsorted(recording.stacks.parent[nodes[ROOTS:]])
    steps = np.arange(ROOTS, len(nodes)) - parents
    new_frames = frames.searchsorted(frame_of_node) + 1
    for at in range(0, len(steps), _BLOCK_ROWS):
        part = slice(at, at + _BLOCK_ROWS)
        database.execute(*insert_block("stacks", pack_columns(steps[part], new_frames[part])))
    _write_frames(database, recording.frames, frames)
    # A change of this horizon also tells a reader to forget the old numbers.
    before_s = max(before_s, horizons(database).get(HOUR_S, 0) + 1)
    database.execute("REPLACE INTO horizons VALUES (?, ?)", (HOUR_S, before_s))


def _drop_events(database: sqlite3.Connection, recording: Recording, before_s: int) -> int:
    """Returns the time at which what is left begins."""
    database.execute("DELETE FROM events WHERE start_s < ?", (before_s,))
    database.execute(
        "UPDATE events SET rolled_into = 0 WHERE rolled_into NOT IN (SELECT serial FROM events)"
    )
    (first,) = database.execute("SELECT min(start_s) FROM events").fetchone()
    before_s = before_s if first is None else first
    for profile in PROFILES.values():
        if profile.level:  # what was live then is carried over
            live = recording.summed(Selection(profile.name, end_ns=before_s * SECOND)).nonzero()
            for statement in chunks.insertions(profile.name, live.at(before_s * SECOND)):
                database.execute(*statement)
    return before_s


def _drop_documents(database: sqlite3.Connection, before_ns: int) -> None:
    ended = "SELECT id FROM processes WHERE json_extract(document, '$.end_ns') < ?1"
    for statement in (
        "DELETE FROM facts WHERE serial <= (SELECT max(last_fact) FROM runs WHERE start_ns <= ?1)",
        f"DELETE FROM facts WHERE json_extract(document, '$.process') IN ({ended})",
        f"DELETE FROM readings WHERE process IN ({ended}) OR (process = 0 AND time_ns < ?1)",
        "DELETE FROM armed WHERE end_ns < ?1",
        f"DELETE FROM threads WHERE json_extract(document, '$.process') IN ({ended})",
        f"DELETE FROM processes WHERE id IN ({ended})",
        "DELETE FROM runs WHERE end_ns < ?1 AND id < (SELECT max(id) FROM runs)",
    ):
        database.execute(statement, (before_ns,))


def _keep_used_stacks(database: sqlite3.Connection, recording: Recording) -> I64:
    """Renumbers the stacks of events and facts. Returns the old number of each new node."""
    tree, width = recording.stacks, len(EventRows._fields)
    serials = [serial for (serial,) in database.execute("SELECT serial FROM events")]
    stacked = "SELECT serial, document FROM facts WHERE json_type(document, '$.stacks') = 'array'"
    facts = [(serial, json.loads(document)) for serial, document in database.execute(stacked)]

    def columns_of(serial: int) -> list[I64]:
        found = database.execute("SELECT data FROM events WHERE serial = ?", (serial,))
        return unpack_table(found.fetchone()[0], width)

    used = np.zeros(tree.count, np.bool_)

    def use(stacks: I64) -> None:
        require(within(stacks, tree.count), "an event has no stack")
        used[stacks] = True

    use(np.arange(ROOTS))
    for serial in serials:
        use(columns_of(serial)[2])
    for _, fact in facts:
        use(np.array(fact["stacks"], np.int64))
    found = np.flatnonzero(used)
    while len(found):
        above = tree.parent[found]
        found = np.unique(above[~used[above]]).astype(np.int64)
        used[found] = True

    renumbered = used.cumsum() - 1
    for serial in serials:
        columns = columns_of(serial)
        columns[2] = renumbered[columns[2]]
        data = pack_columns(*columns)
        database.execute("UPDATE events SET data = ? WHERE serial = ?", (data, serial))
    for serial, fact in facts:
        document = json.dumps(fact | {"stacks": renumbered[fact["stacks"]].tolist()})
        database.execute("UPDATE facts SET document = ? WHERE serial = ?", (document, serial))
    return np.flatnonzero(used)


def _write_frames(database: sqlite3.Connection, table: FrameTable, frames: I64) -> None:
    modules = np.unique(table.module[frames])
    documents = dict(database.execute("SELECT id, document FROM modules"))
    database.execute("DELETE FROM modules")
    for new, old in enumerate(modules.tolist(), 1):
        if old in documents:
            row = (new, json.dumps(json.loads(documents[old]) | {"id": new}))
            database.execute("INSERT INTO modules VALUES (NULL, ?, ?)", row)

    strings = StringNumbers()

    def renumber(old: U32) -> I64:
        return strings.number([table.strings[n] if n else None for n in old.tolist()])

    sources = np.array([table.source_of(module) for module in modules.tolist()], np.int64)
    for at in range(0, len(frames), _BLOCK_ROWS):
        part = frames[at : at + _BLOCK_ROWS]
        ids = np.arange(at + 1, at + 1 + len(part))
        owners = modules.searchsorted(table.module[part]) + 1
        block = pack_columns(np.diff(ids, prepend=0), owners, table.address[part])
        database.execute(*insert_block("frames", block))
        lengths = table.symbol_count[part].astype(np.int64)
        symbols = ranges(table.first_symbol[part].astype(np.int64), lengths)
        names = NameColumns(
            np.arange(1, len(modules) + 1),
            sources,
            ids,
            lengths,
            renumber(table.function[symbols]),
            renumber(table.file[symbols]),
            table.line[symbols].astype(np.int64),
            table.named[symbols].astype(np.int64),
            table.start_line[symbols].astype(np.int64),
            renumber(table.full_name[symbols]),
            table.block_use[symbols].astype(np.int64),
        )
        database.execute(*insert_block("strings", pack_strings(strings.take_new())))
        database.execute(*insert_block("names", pack_columns(*names)))
