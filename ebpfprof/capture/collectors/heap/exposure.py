"""Tells the blocks that outlived a window from those that it merely cut off.

A short-lived block that is allocated just before its thread's last probed call is freed unseen. If
a leak then takes its address and writes the same contents, it looks allocated for ever.
"""

import numpy as np

from ebpfprof.capture.collectors.heap.sums import Sums
from ebpfprof.common.arrays import I64, U64, Rows

_FEWEST_LIFETIMES = 8
_USUAL = 0.98


def exposures(blocks: Rows, timings: Rows) -> I64:
    """The nanoseconds for which each block's thread was probed after it in one window, or 0."""
    last_hits = dict(timings[["tid", "time"]].tolist())
    births = blocks[["tid", "time"]].tolist()
    return np.array([last_hits.get(tid, born) - born for tid, born in births], np.int64)


def usual_lifetimes(stacks: U64, lifetimes: Sums) -> I64:
    """What nearly all freed blocks of each stack lasted less than; 0 if too few were freed.

    `lifetimes` is sorted, with a row of samples for each stack and bucket.
    """
    if not len(lifetimes.stacks):
        return np.zeros(len(stacks), np.int64)
    before = np.append(0, lifetimes.values[:, 0].cumsum())
    first = before[lifetimes.stacks.searchsorted(stacks)]
    count = before[lifetimes.stacks.searchsorted(stacks, "right")] - first
    buckets = lifetimes.parts[before.searchsorted(first + _USUAL * count) - 1]
    return np.where(count >= _FEWEST_LIFETIMES, 1 << np.minimum(buckets, 62), 0)


def weights(exposed: I64, usual: I64, window_ns: int) -> np.ndarray:
    """0 for a block that proves nothing. The others stand for those too.

    Where blocks usually last for most of a window, none can be told apart, and all are kept.
    """
    needed = np.where(2 * usual <= window_ns, usual, 0)
    return np.where(exposed >= needed, 1 / (1 - needed / max(window_ns, 1)), 0)
