"""Moves an interpreter's frames to their places among the native ones: see interpreted.h."""

import numpy as np

from ebpfprof.capture.stacks.words import frame_format, is_interpreted
from ebpfprof.common.arrays import I64, U32, U64, Bools


def interleave(words: U64, depths: U32, complete: Bools) -> tuple[U64, U32, U32]:
    """Puts the frames of stacks that lie in a row in the order of their calls.

    Returns the words, the depths, and for each word the module of its interpreter, or 0.
    """
    form, words = frame_format(), _lift_global_locks(words, depths)
    interpreted, kept = is_interpreted(words), (words < form.NOTE) | (words >= form.GLOBAL_LOCK)
    interpreters = np.zeros(len(words), np.uint32)
    if kept.all():
        return words, depths, interpreters
    headers = np.flatnonzero(~kept & (words >= form.INTERPRETER))
    frames = np.flatnonzero(interpreted)
    interpreters[frames] = words[headers[np.searchsorted(headers, frames) - 1]]
    owners = np.arange(len(depths)).repeat(depths)
    last_places = depths.cumsum(dtype=np.int64)[owners]
    ends_run = interpreted & (words & form.ENDS_RUN != 0)
    places = 2 * np.arange(len(words))
    has_outer_runs = np.zeros(len(depths), np.bool_)
    for interpreter in np.unique(interpreters[frames]).tolist():
        own = interpreters == interpreter
        calls = np.flatnonzero(words == form.LOOP_CALL | np.uint64(interpreter))
        call_counts = np.bincount(owners[calls], minlength=len(depths))
        runs, run_counts = _count_so_far(ends_run & own, owners, depths)
        # The innermost call may not have linked its frame yet, or have unlinked it already. So runs
        # and calls are paired from the root, wherever that was reached.
        runs += np.where(complete, call_counts - run_counts, 0)[owners] - ends_run
        runs = np.maximum(runs, 0)
        paired = own & (runs < call_counts[owners])
        first_calls = call_counts.cumsum() - call_counts
        places[paired] = 2 * calls[first_calls[owners[paired]] + runs[paired]]
        # Runs whose calls the native walk did not reach go last. Those of a second interpreter are
        # left out, because nothing tells which of the two has called the other.
        outer = own & ~paired
        places[outer] = 2 * last_places[outer] - 1
        kept &= ~(outer & has_outer_runs[owners])
        has_outer_runs[owners[outer]] = True

    order = np.flatnonzero(kept)[np.argsort(places[kept], kind="stable")]
    plain = np.where(ends_run, words ^ form.ENDS_RUN, words)
    depths = np.bincount(owners[kept], minlength=len(depths)).astype(np.uint32)
    return plain[order], depths, interpreters[order]


def _lift_global_locks(words: U64, depths: U32) -> U64:
    """The kernel pushes such a frame first. It belongs above those of the C library."""
    form = frame_format()
    locks = np.flatnonzero((words >= form.GLOBAL_LOCK) & (words < form.KERNEL))
    if not len(locks):
        return words
    modules = words >> np.uint64(form.FRAME_ADDRESS_BITS)
    stack_ends = depths.cumsum(dtype=np.int64)
    changes = np.union1d(np.flatnonzero(modules[1:] != modules[:-1]) + 1, stack_ends)
    own_ends = stack_ends[np.searchsorted(stack_ends, locks, "right")]
    ends = changes[np.searchsorted(changes, np.minimum(locks + 2, own_ends))]
    places = 2 * np.arange(len(words))
    places[locks] = 2 * ends - 1
    plain = words.copy()
    plain[locks] ^= form.GLOBAL_LOCK
    return plain[places.argsort(kind="stable")]


def _count_so_far(marks: Bools, owners: I64, depths: U32) -> tuple[I64, I64]:
    """For each word, the marks in its stack up to and with it; and for each stack, all of them."""
    totals = np.bincount(owners[marks], minlength=len(depths))
    return marks.cumsum() - (totals.cumsum() - totals).repeat(depths), totals
