"""The pools of declared allocators."""

from functools import cached_property
from typing import Any

from ebpfprof.analysis.pools import Pool, pools
from ebpfprof.common import text
from ebpfprof.output.report.layout import Line, Style
from ebpfprof.output.report.section import Section
from ebpfprof.output.report.table import Column, Table, Value

_ROWS = 6
COLUMNS = [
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


def cells(pool: Pool, columns: list[Column]) -> list[Value]:
    return [getattr(pool, column.key) for column in columns]


def explain(found: list[Pool]) -> str:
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
    order = 48

    @cached_property
    def _pools(self) -> list[Pool]:
        return pools(self.recording)

    def lines(self, width: int) -> list[Line]:
        if not (shown := self._pools[:_ROWS]):
            return []
        columns = [c for c in COLUMNS[:-1] if any(getattr(pool, c.key) for pool in shown)]
        more = len(self._pools) - _ROWS
        note = f"{more:,} more in `ebpfprof report --table pools`. " if more > 0 else ""
        rows = [cells(pool, columns) for pool in shown]
        return Table(columns, rows, note=note + explain(shown)).lines(width, Style.FAINT)

    def document(self) -> dict[str, Any]:
        return {"pools": [pool._asdict() for pool in self._pools]}


SECTION = PoolSection
