"""Each thread's weight in the selected profile, and what it waited for."""

import numpy as np
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from ebpfprof.analysis.waiting.times import ThreadTimes
from ebpfprof.common.arrays import I64
from ebpfprof.common.units import SECOND
from ebpfprof.output.dashboard.parameters import Parameters, nanoseconds
from ebpfprof.recording import query
from ebpfprof.recording.model import Thread
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.schema import SPANS
from ebpfprof.recording.selection import Selection

_MOST_BUCKETS = 1000
_MOST_TRACED = 500
_MEAN = "runqueue_mean_ns"

Figure = float | UnsetType | None
"""Null if it is not known for a thread, and absent if it is known for none."""


class ThreadName(Struct):
    pid: int
    process: str
    tid: int
    name: str


class ThreadIdentity(ThreadName):
    labels: dict[str, str]


class ThreadWeight(ThreadIdentity):
    weight: int
    samples: int


class Threads(Struct):
    threads: list[ThreadWeight]
    buckets: int | UnsetType = UNSET
    activity: I64 | UnsetType = UNSET
    """A row of `buckets` weights for each of the first threads, if `bucket` was given."""


class ThreadWaits(ThreadName):
    offcpu_ns: Figure = UNSET
    wakeups: Figure = UNSET
    runqueue_ns: Figure = UNSET
    runqueue_mean_ns: Figure = UNSET
    runqueue_max_ns: Figure = UNSET
    lock_wait_ns: Figure = UNSET
    lock_held_ns: Figure = UNSET
    allocator_ns: Figure = UNSET


class ThreadWaitTable(Struct):
    columns: list[str]
    threads: list[ThreadWaits]


def identity(recording: Recording, thread: Thread) -> tuple[int, str, int, str, dict[str, str]]:
    """The fields of a `ThreadIdentity`."""
    process = recording.process_of(thread.id)
    return process.pid, process.name, thread.tid, thread.name, process.labels


def threads(recording: Recording, selection: Selection, parameters: Parameters) -> Threads:
    totals = query.thread_totals(recording, selection)
    rows = [ThreadWeight(*identity(recording, t.thread), t.weight, t.count) for t in totals]
    if bucket := nanoseconds(parameters, "bucket"):
        traced = np.array([total.thread.id for total in totals[:_MOST_TRACED]], np.int64)
        return Threads(rows, *_activity(recording, selection, bucket, traced))
    return Threads(rows)


def _activity(recording: Recording, selection: Selection, bucket: int, ids: I64) -> tuple[int, I64]:
    start, end = recording.span(selection)
    count = min(max(-((start - end) // bucket), 1), _MOST_BUCKETS)
    weights = np.zeros((len(ids), count), np.int64)
    order = ids.argsort()
    span = max((s for s in SPANS if bucket % (s * SECOND) == 0), default=1)
    for rows in recording.chunks(selection, span):
        rows = rows.take(np.isin(rows.threads, ids))
        row = order[ids.searchsorted(rows.threads, sorter=order)]
        np.add.at(weights, (row, ((rows.times - start) // bucket).clip(0, count - 1)), rows.weights)
    return count, (weights.cumsum(axis=1) if selection.kind.level else weights).ravel()


def thread_times(recording: Recording, selection: Selection, _: Parameters) -> ThreadWaitTable:
    columns = ThreadTimes(recording, selection).of_threads()
    rows: dict[tuple[int, str, int, str], dict[str, float | None]] = {}
    for thread in recording.threads.values():
        own = {name: figures[thread.id] for name, figures in columns.items()}
        known = any(figure is not None for figure in own.values())
        if known and selection.admits(recording.process_of(thread.id), thread):
            key = identity(recording, thread)[:4]
            rows[key] = _across_runs(rows[key], own) if key in rows else own
    found = [replace(ThreadWaits(*key), **row) for key, row in rows.items()]
    return ThreadWaitTable(list(columns), found)


def _across_runs(*runs: dict[str, float | None]) -> dict[str, float | None]:
    """Joins a thread's figures, since each of a daemon's runs records the thread anew."""
    joined: dict[str, float | None] = {}
    for name in runs[0]:
        known = [figure for run in runs if (figure := run[name]) is not None]
        joined[name] = (max if name == "runqueue_max_ns" else sum)(known) if known else None
    waits = [(run["runqueue_ns"] or 0) / mean for run in runs if (mean := run.get(_MEAN))]
    if len(waits) > 1:
        joined[_MEAN] = (joined["runqueue_ns"] or 0) / sum(waits)
    return joined
