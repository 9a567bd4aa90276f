"""The functions that `--calls` matched."""

from collections.abc import Iterator

from msgspec.structs import replace

from ebpfprof.analysis.calls import Calls, by_function, figures
from ebpfprof.common import text
from ebpfprof.output.report.layout import Line, Style
from ebpfprof.output.report.section import Section
from ebpfprof.output.report.table import Column, Table, Value

_ROWS = 10
_FIGURES = [
    Column("calls", "CALLS", "count"),
    Column("timed", "TIMED", "count"),
    Column("total_ns", "TOTAL", "nanoseconds"),
    Column("mean_ns", "MEAN", "nanoseconds"),
    Column("max_ns", "MAX", "nanoseconds"),
    Column("bytes_per_call", "BYTES/CALL", "bytes"),
]
_PER_CALL = [
    Column("lock_wait_ns_per_call", "LOCK WAIT", "nanoseconds"),
    Column("lock_held_ns_per_call", "LOCK HELD", "nanoseconds"),
    Column("allocator_ns_per_call", "ALLOCATOR", "nanoseconds"),
]
_NAMES = [Column("function", "FUNCTION", "name"), Column("module", "MODULE", "name")]
_THREAD = [
    Column("pid", "PID", "id"),
    Column("tid", "TID", "id"),
    Column("thread", "THREAD", "name"),
]


def call_table(calls: Calls) -> Table:
    note = (
        "Times are wall-clock, with callees, of the TIMED calls: those whose end was seen."
        " LOCK WAIT, LOCK HELD and ALLOCATOR are per call."
    )
    sums = sum(row.calls for row in calls.counts), sum(row.timed for row in calls.counts)
    total: list[Value] = [*sums, *[""] * 7, "total", *[""] * 4]
    table = Table.of([*_FIGURES, *_PER_CALL, *_NAMES, *_THREAD], calls.threads, note)
    return replace(table, total=total)


class CallSection(Section):
    title = "CALLS"

    def lines(self, width: int) -> list[Line]:
        counts = self.results.calls.counts
        if not (functions := by_function(counts)):
            return []
        more = len(functions) > _ROWS or len(counts) > len(functions)
        note = "`ebpfprof report --table calls` lists every function and thread." if more else ""
        table = Table.of([*_FIGURES, _NAMES[0]], map(figures, functions[:_ROWS]), note)
        return table.lines(width, Style.FAINT)

    def notices(self) -> Iterator[str]:
        counts = self.results.calls.counts
        if cut := [row.function for row in by_function(counts) if row.cut]:
            calls = text.counted(sum(row.cut for row in counts), "call")
            yield (
                f"{calls} of {text.shorten(', '.join(cut), 80)} ended in a tail call that cannot be"
                " followed, and went untimed. Match the caller or the callee instead."
            )
        if any(row.timed and row.bytes is None for row in counts):
            yield (
                "Bytes per call are known only while the heap's probes stay armed."
                " Record with --heap exact for them."
            )
