"""A row for each thread, with a column for every profile that was recorded."""

from ebpfprof.recording import query
from ebpfprof.recording.selection import Selection
from ebpfprof.report.table import Column, Table, Value
from ebpfprof.report.whole import Report

_SUFFIXES = {"nanoseconds": "_ns", "bytes": "_bytes"}
_IDENTITY = [
    Column("pid", "PID", "id"),
    Column("process", "PROCESS", "name"),
    Column("tid", "TID", "id"),
    Column("thread", "THREAD", "name"),
]


def build(report: Report) -> Table:
    recording = report.recording
    measures: list[tuple[Column, dict[int, float]]] = []
    for profile in recording.profiles():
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
    for thread_id in dict.fromkeys(thread for _, values in measures for thread in values):
        thread, process = recording.thread(thread_id), recording.process_of(thread_id)
        figures = [values.get(thread_id, 0) for _, values in measures]
        rows.append([process.pid, process.name, thread.tid, thread.name, *figures])
    total: list[Value] = ["", "total", "", ""]
    total += [round(sum(values.values()), 9) for _, values in measures]
    return Table(_IDENTITY + [column for column, _ in measures], rows, total)
