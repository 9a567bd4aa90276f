"""Turns spans of time, such as waits, into events."""

import numpy as np

from ebpfprof.capture.collectors.records import make_events
from ebpfprof.capture.context import Context
from ebpfprof.common.arrays import I64, Rows

INTERVAL = np.dtype(
    [("task", "u8"), ("stack", "u8"), ("start", "i8"), ("end", "i8"), ("weight", "f8")]
)
"""`task` has the PID in its high half and the thread id in its low half."""
_SLICES_NS = (10**8, 10**9, 10**12)
_MERGED_NS = (10**7, 10**8)
_MOST_EVENTS = 4000


def intervals_of(records: Rows, weights: np.ndarray) -> Rows:
    intervals = np.empty(len(records), INTERVAL)
    intervals["task"] = records["pid"].astype(np.uint64) << np.uint64(32) | records["tid"]
    intervals["weight"] = weights
    for name in ("stack", "start", "end"):
        intervals[name] = records[name]
    return intervals


def merged(intervals: Rows, slots: I64) -> Rows:
    """Sums the intervals of each thread, stack and slot. A sum has the times of its first."""
    if not len(intervals):
        return intervals
    order = np.lexsort((slots, intervals["stack"], intervals["task"]))
    intervals, differs = intervals[order], np.zeros(len(order) - 1, np.bool_)
    for column in (intervals["task"], intervals["stack"], slots[order]):
        differs |= column[1:] != column[:-1]
    firsts = np.flatnonzero(np.append(True, differs))
    sums: Rows = intervals[firsts]
    sums["weight"] = np.add.reduceat(intervals["weight"], firsts)
    return sums


def record_intervals(context: Context, profile: str, intervals: Rows) -> None:
    """Spreads each interval's weight over its time, as finely as `_MOST_EVENTS` allows."""
    intervals = intervals[intervals["weight"] >= 0.5]
    pieces = _sliced(intervals, context.sink.start)
    for width in _MERGED_NS:
        if len(pieces) > _MOST_EVENTS:
            pieces = merged(pieces, (pieces["start"] - context.sink.start) // width)
    pids, tids = np.divmod(pieces["task"], np.uint64(2**32))
    events = make_events(context.events, profile, len(pieces), pid=pids, tid=tids)
    events["time"], events["stack"] = (pieces["start"] + pieces["end"]) // 2, pieces["stack"]
    events["weight"] = np.rint(pieces["weight"])
    context.events.add(events)


def _sliced(intervals: Rows, origin: int) -> Rows:
    """Cut at round times of the recording's clock."""
    start = intervals["start"] - origin
    end = np.maximum(intervals["end"] - origin, start + 1)
    for width in _SLICES_NS:
        counts = (end - 1) // width - start // width + 1
        if counts.sum() - len(counts) <= _MOST_EVENTS:
            break
    of = np.repeat(np.arange(len(counts)), counts)
    slot = start[of] // width + np.arange(len(of)) - (counts.cumsum() - counts)[of]
    first, last = np.maximum(start[of], slot * width), np.minimum(end[of], (slot + 1) * width)
    pieces: Rows = intervals[of]
    pieces["weight"] *= (last - first) / (end - start)[of]
    pieces["start"], pieces["end"] = first + origin, last + origin
    return pieces
