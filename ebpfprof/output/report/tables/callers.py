"""Allocations by calling line and allocator function."""

from collections import Counter

from ebpfprof.analysis.heap.sites import Site, place
from ebpfprof.analysis.waiting.allocations import Locked, locked_allocations
from ebpfprof.output.report.heap_tables import Names, usage_table
from ebpfprof.output.report.table import Column, Table, Value
from ebpfprof.output.report.whole import Report

_NAMES = [Column("caller", "CALLER", "name"), Column("method", "METHOD", "name")]
_UNDER_LOCK = Column("under_lock_share", "UNDER LOCK", "share")


def build(report: Report) -> Table | None:
    table = usage_table(report.subject.heap, _NAMES, _names)
    if table is None or "lock_held" not in report.recording.run.profiles:
        return table
    return _with_locks(table, locked_allocations(report.subject.heap))


def _names(site: Site) -> Names:
    return place(site.caller), site.method


def _with_locks(table: Table, allocations: list[Locked]) -> Table:
    locked, watched = Counter[Names](), Counter[Names]()
    for found in allocations:
        locked[_names(found.site)] += found.locked
        watched[_names(found.site)] += found.watched
    at = len(table.columns) - len(_NAMES)

    def widened(row: list[Value], part: int, whole: int) -> list[Value]:
        return [*row[:at], part / whole if whole else None, *row[at:]]

    return table._replace(
        columns=[*table.columns[:at], _UNDER_LOCK, *_NAMES],
        rows=[
            widened(row, locked[tuple(row[at:])], watched[tuple(row[at:])]) for row in table.rows
        ],
        total=table.total and widened(table.total, locked.total(), watched.total()),
    )
