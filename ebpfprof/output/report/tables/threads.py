"""A row for each thread, with a column for every profile that was recorded."""

from collections.abc import Mapping

from ebpfprof.analysis.waiting import times
from ebpfprof.output.report.table import Column, Table, Value
from ebpfprof.output.report.waiting import NOT_ADDITIVE, THREAD_COLUMNS
from ebpfprof.output.report.whole import Report
from ebpfprof.recording import query
from ebpfprof.recording.selection import Selection

_SUFFIXES = {"nanoseconds": "_ns", "bytes": "_bytes"}
_IDENTITY = [
    Column("pid", "PID", "id"),
    Column("process", "PROCESS", "name"),
    Column("tid", "TID", "id"),
    Column("thread", "THREAD", "name"),
]


def build(report: Report) -> Table:
    recording = report.recording
    waiting = times.Times(recording).of_threads()
    measures: list[tuple[Column, Mapping[int, float | None]]] = [
        (THREAD_COLUMNS[key], figures) for key, figures in waiting.items()
    ]
    for profile in recording.profiles():
        if profile.name in times.PROFILES:
            continue
        totals = query.thread_totals(recording, Selection(profile.name))
        weights: dict[int, float] = {total.thread.id: total.weight for total in totals}
        key = profile.name + _SUFFIXES.get(profile.unit, "")
        column = Column(key, profile.title.upper(), profile.unit)
        if profile.name == "cpu":
            whole = sum(weights.values()) or 1
            shares = {thread: weight / whole for thread, weight in weights.items()}
            measures[:0] = [
                (column, weights),
                (Column("cpu_share", "SHARE", "share"), shares),
                (Column("samples", "SAMPLES", "count"), {t.thread.id: t.count for t in totals}),
            ]
        elif weights:
            measures.append((column, weights))
    for section in report.sections:
        measures += section.thread_columns()

    rows: list[list[Value]] = []
    for thread_id in dict.fromkeys(t for _, values in measures for t in values if values[t]):
        thread, process = recording.thread(thread_id), recording.process_of(thread_id)
        figures = [values.get(thread_id, 0) for _, values in measures]
        rows.append([process.pid, process.name, thread.tid, thread.name, *figures])
    total: list[Value] = ["", "total", "", ""]
    for column, values in measures:
        total.append(
            "" if column.key in NOT_ADDITIVE else round(sum(filter(None, values.values())), 9)
        )
    return Table(_IDENTITY + [column for column, _ in measures], rows, total)
