"""A row for each pool of each process."""

from ebpfprof.analysis.pools import Pool, pools
from ebpfprof.output.report.sections.pools import COLUMNS, cells, explain
from ebpfprof.output.report.table import Table, Value
from ebpfprof.output.report.whole import Report

_NOTE = "LIVE counts what was allocated since the probes went live, and has not been freed."


def build(report: Report) -> Table | None:
    return table_of(pools(report.recording))


def table_of(found: list[Pool]) -> Table | None:
    if not found:
        return None
    rows = [cells(pool, COLUMNS) for pool in found]
    total: list[Value] = []
    for column in COLUMNS:
        values = [getattr(pool, column.key) for pool in found]
        if column.unit in ("count", "bytes"):
            total.append(None if None in values else sum(values))
        else:
            total.append("total" if column.key == "pool" else "")
    return Table(COLUMNS, rows, total, explain(found) or _NOTE)
