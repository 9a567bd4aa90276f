"""A row for each thread, with a column for every profile that was recorded."""

from collections import Counter
from collections.abc import Mapping

from ebpfprof.analysis.results import Results
from ebpfprof.analysis.waiting import times
from ebpfprof.output.report.table import Column, Table, Value
from ebpfprof.output.report.tables.heap import FREED, FREES
from ebpfprof.recording import query
from ebpfprof.recording.selection import Selection

_SUFFIXES = {"nanoseconds": "_ns", "bytes": "_bytes"}
_WAITING = [
    Column("offcpu_ns", "BLOCKED", "nanoseconds"),
    Column("wakeups", "WAKE-UPS", "count"),
    Column("runqueue_ns", "QUEUED", "nanoseconds"),
    Column("runqueue_mean_ns", "MEAN", "nanoseconds"),
    Column("runqueue_max_ns", "MAX", "nanoseconds"),
    Column("lock_wait_ns", "LOCK WAIT", "nanoseconds"),
    Column("lock_held_ns", "LOCK HELD", "nanoseconds"),
    Column("allocator_ns", "ALLOCATOR", "nanoseconds"),
]
_NOT_ADDITIVE = "runqueue_mean_ns", "runqueue_max_ns"
_IDENTITY = [
    Column("pid", "PID", "id"),
    Column("process", "PROCESS", "name"),
    Column("tid", "TID", "id"),
    Column("thread", "THREAD", "name"),
]


def thread_table(results: Results) -> Table:
    recording = results.recording
    waiting = times.ThreadTimes(recording).of_threads()
    measures: list[tuple[Column, Mapping[int, float | None]]] = [
        (column, waiting[column.key]) for column in _WAITING if column.key in waiting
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
    frees, freed = Counter[int](), Counter[int]()
    for details in results.heap.details.values():
        for _, thread_id, count, size, _ in details.frees:
            frees[thread_id] += count
            freed[thread_id] += size
    if frees:
        measures += (FREES, frees), (FREED, freed)

    rows: list[list[Value]] = []
    for thread_id in dict.fromkeys(t for _, values in measures for t in values if values[t]):
        thread, process = recording.thread(thread_id), recording.process_of(thread_id)
        figures = [values.get(thread_id, 0) for _, values in measures]
        rows.append([process.pid, process.name, thread.tid, thread.name, *figures])
    total: list[Value] = ["", "total", "", ""]
    for column, values in measures:
        summed = round(sum(filter(None, values.values())), 9)
        total.append("" if column.key in _NOT_ADDITIVE else summed)
    return Table(_IDENTITY + [column for column, _ in measures], rows, total)
