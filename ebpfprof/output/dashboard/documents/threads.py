"""Each thread's weight, and for the heaviest their weight over time."""

import numpy as np

from ebpfprof.common.units import SECOND
from ebpfprof.output.dashboard.packing import Document
from ebpfprof.output.dashboard.parameters import Parameters, nanoseconds
from ebpfprof.recording import query
from ebpfprof.recording.model import Thread
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.schema import SPANS
from ebpfprof.recording.selection import Selection

MOST_BUCKETS = 1000
MOST_TRACED = 500


def document(recording: Recording, selection: Selection, parameters: Parameters) -> Document:
    """With `bucket`, `activity` has a row of `buckets` weights for each of the first threads."""
    totals = query.thread_totals(recording, selection)
    answer: Document = {
        "threads": [
            {**describe(recording, total.thread), "weight": total.weight, "samples": total.count}
            for total in totals
        ]
    }
    if bucket := nanoseconds(parameters, "bucket"):
        traced = [total.thread.id for total in totals[:MOST_TRACED]]
        answer |= _activity(recording, selection, bucket, traced)
    return answer


def describe(recording: Recording, thread: Thread) -> Document:
    process = recording.process_of(thread.id)
    return {
        "tid": thread.tid,
        "name": thread.name,
        "pid": process.pid,
        "process": process.name,
        "labels": process.labels,
    }


def _activity(
    recording: Recording, selection: Selection, bucket: int, threads: list[int]
) -> Document:
    start, end = recording.span(selection)
    count = min(max(-((start - end) // bucket), 1), MOST_BUCKETS)
    weights = np.zeros((len(threads), count), np.int64)
    ids = np.array(threads, np.int64)
    order = ids.argsort()
    span = max((s for s in SPANS if bucket % (s * SECOND) == 0), default=1)
    for rows in recording.chunks(selection, span):
        rows = rows.take(np.isin(rows.threads, ids))
        row = order[ids.searchsorted(rows.threads, sorter=order)]
        np.add.at(weights, (row, ((rows.times - start) // bucket).clip(0, count - 1)), rows.weights)
    activity = weights.cumsum(axis=1) if selection.kind.level else weights
    return {"buckets": count, "activity": activity.ravel()}
