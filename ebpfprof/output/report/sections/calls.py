"""The functions that `--calls` matched."""

from functools import cached_property
from typing import Any

from ebpfprof.analysis.calls import Calls, by_function, by_thread
from ebpfprof.analysis.waiting.times import ALLOCATOR, Times
from ebpfprof.common import text
from ebpfprof.output.report.layout import Line, Style
from ebpfprof.output.report.section import Section
from ebpfprof.output.report.table import Column, Table, Value
from ebpfprof.recording.reader import Recording

_ROWS = 10
FIGURES = [
    Column("calls", "CALLS", "count"),
    Column("timed", "TIMED", "count"),
    Column("total_ns", "TOTAL", "nanoseconds"),
    Column("mean_ns", "MEAN", "nanoseconds"),
    Column("max_ns", "MAX", "nanoseconds"),
    Column("bytes_per_call", "BYTES/CALL", "bytes"),
]
_PER_CALL = {
    "lock_wait": Column("lock_wait_ns_per_call", "LOCK WAIT", "nanoseconds"),
    "lock_held": Column("lock_held_ns_per_call", "LOCK HELD", "nanoseconds"),
    ALLOCATOR: Column("allocator_ns_per_call", "ALLOCATOR", "nanoseconds"),
}
_NAMES = [Column("function", "FUNCTION", "name"), Column("module", "MODULE", "name")]
_THREAD = [
    Column("pid", "PID", "id"),
    Column("tid", "TID", "id"),
    Column("thread", "THREAD", "name"),
]


def _figures(row: Calls) -> list[Value]:
    total = row.nanoseconds if row.timed else None
    return [row.calls, row.timed, total, row.mean_ns, row.max_ns, row.bytes_per_call]


def _per_call(times: Times, profile: str, rows: list[Calls]) -> list[Value]:
    known = [row.thread and row.calls and times.knows(profile, row.process) for row in rows]
    if not any(known):
        return [None] * len(rows)
    time_of = times.within(profile, {row.function for row in rows})
    return [
        time_of(row.thread, row.function) / row.calls if is_known else None
        for row, is_known in zip(rows, known, strict=True)
    ]


def thread_table(recording: Recording, rows: list[Calls]) -> Table:
    times = Times(recording)
    per_call = [_per_call(times, profile, rows) for profile in _PER_CALL]
    cells: list[list[Value]] = []
    for row, *spent in zip(rows, *per_call, strict=True):
        process = recording.processes.get(row.process)
        thread = recording.thread(row.thread) if row.thread else None
        who: list[Value] = [process.pid if process else None, thread.tid if thread else None]
        who.append(thread.name if thread else "[other]")
        cells.append([*_figures(row), *spent, row.function, row.module, *who])
    total: list[Value] = [sum(row.calls for row in rows), sum(row.timed for row in rows)]
    total += [*[""] * 7, "total", *[""] * 4]
    note = (
        "Times are wall-clock, with callees, of the TIMED calls: those whose end was seen."
        " LOCK WAIT, LOCK HELD and ALLOCATOR are per call."
    )
    return Table([*FIGURES, *_PER_CALL.values(), *_NAMES, *_THREAD], cells, total, note)


class CallSection(Section):
    title = "CALLS"
    order = 70

    @cached_property
    def _rows(self) -> list[Calls]:
        return by_thread(self.recording)

    def lines(self, width: int) -> list[Line]:
        if not (functions := by_function(self._rows)):
            return []
        rows = [[*_figures(row), row.function] for row in functions[:_ROWS]]
        more = len(functions) > _ROWS or len(self._rows) > len(functions)
        note = "`ebpfprof report --table calls` lists every function and thread." if more else ""
        return Table([*FIGURES, _NAMES[0]], rows, note=note).lines(width, Style.FAINT)

    def document(self) -> dict[str, Any]:
        return {"calls": thread_table(self.recording, self._rows).document()}

    def notices(self) -> list[str]:
        notices = []
        if cut := [row.function for row in by_function(self._rows) if row.cut]:
            calls = text.counted(sum(row.cut for row in self._rows), "call")
            notices.append(
                f"{calls} of {text.shorten(', '.join(cut), 80)} ended in a tail call that cannot be"
                " followed, and went untimed. Match the caller or the callee instead."
            )
        if any(row.timed and row.bytes is None for row in self._rows):
            notices.append(
                "Bytes per call are known only while the heap's probes stay armed."
                " Record with --heap exact for them."
            )
        return notices


SECTION = CallSection
