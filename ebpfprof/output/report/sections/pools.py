"""The pools of declared allocators."""

from msgspec.structs import replace

from ebpfprof.analysis.pools import Pool
from ebpfprof.common import text
from ebpfprof.output.report.layout import Line, Style
from ebpfprof.output.report.section import Section
from ebpfprof.output.report.table import Column, Table, Value

_ROWS = 6
_COLUMNS = [
    Column("live", "LIVE", "count"),
    Column("live_bytes", "LIVE BYTES", "bytes"),
    Column("allocs", "ALLOCS", "count"),
    Column("frees", "FREES", "count"),
    Column("resets", "RESETS", "count"),
    Column("bytes", "BYTES", "bytes"),
    Column("coverage", "ARMED", "share"),
    Column("pool", "POOL", "name"),
    Column("allocator", "ALLOCATOR", "name"),
    Column("pid", "PID", "id"),
]


def pool_table(found: list[Pool]) -> Table:
    note = "LIVE counts what was allocated since the probes went live, and has not been freed."
    total = [_total(column, found) for column in _COLUMNS]
    return replace(Table.of(_COLUMNS, found, _unknown_live(found) or note), total=total)


def _total(column: Column, found: list[Pool]) -> Value:
    if column.unit not in ("count", "bytes"):
        return "total" if column.key == "pool" else ""
    values = [getattr(pool, column.key) for pool in found]
    return None if None in values else sum(values)


def _unknown_live(found: list[Pool]) -> str:
    """Why live objects are not shown, if they are not."""
    unknown = [pool for pool in found if pool.live is None and pool.pid]
    if not unknown:
        return ""
    if (armed := min(1.0 if p.coverage is None else p.coverage for p in unknown)) < 0.999:
        return (
            f"Pool calls were seen for {text.percent(armed)} of the time, so live objects are not"
            " known. --heap exact sees them all."
        )
    return (
        "Live objects of some pools are not known: there were too many to remember, the probes were"
        " renewed, or a function left by a tail call. Use --heap exact, and see `return_probe`."
    )


class PoolSection(Section):
    title = "POOLS"

    def lines(self, width: int) -> list[Line]:
        if not (shown := self.results.pools[:_ROWS]):
            return []
        columns = [c for c in _COLUMNS[:-1] if any(getattr(pool, c.key) for pool in shown)]
        more = len(self.results.pools) - _ROWS
        note = f"{more:,} more in `ebpfprof report --table pools`. " if more > 0 else ""
        return Table.of(columns, shown, note + _unknown_live(shown)).lines(width, Style.FAINT)
