"""Moves an interpreter's frames to their places among the native ones: see interpreted.h."""

import numpy as np

from ebpfprof.common.arrays import I64, U32, U64, Bools

# The forms of a frame word are described in bpf/include/records.h.
POSITION_BITS = 18
UNKNOWN_POSITION = (1 << POSITION_BITS) - 1
FIRST_INTERPRETED_WORD = 0x8 << 60
_ENDS_RUN = np.uint64(1 << 61)
_ANCHOR, _LOOP_CALL, _GLOBAL_LOCK = 0xC, 0xD, 0xE
_ADDRESS_BITS = 40


def is_interpreted(words: U64) -> Bools:
    found: Bools = words >> np.uint64(62) == 2
    return found


def interleave(words: U64, depths: U32, complete: Bools) -> tuple[U64, U32]:
    """Stacks in a row, as the kernel sent them, to the same stacks in the order of their calls."""
    words = _lift_global_locks(words, depths)
    interpreted, tags = is_interpreted(words), words >> np.uint64(60)
    if not interpreted.any() and _LOOP_CALL not in tags:
        return words, depths
    owners = np.arange(len(depths)).repeat(depths)
    ends_run = interpreted & (words & _ENDS_RUN != 0)
    calls, call_counts = _count_so_far(tags == _LOOP_CALL, owners, depths)
    runs, run_counts = _count_so_far(ends_run, owners, depths)
    # The innermost call may not have linked its frame yet, or have unlinked it already. So runs
    # and calls are paired from the root, wherever that was reached.
    runs += np.where(complete, call_counts - run_counts, 0)[owners] - ends_run
    places = np.where(interpreted, 2 * np.maximum(runs, 0) + 1, 2 * calls)

    kept = np.flatnonzero((tags != _ANCHOR) & (tags != _LOOP_CALL))
    order = kept[np.argsort(owners[kept] << 16 | places[kept], kind="stable")]
    plain = np.where(ends_run, words ^ _ENDS_RUN, words)
    return plain[order], np.bincount(owners[kept], minlength=len(depths)).astype(np.uint32)


def _lift_global_locks(words: U64, depths: U32) -> U64:
    """The kernel pushes such a frame first. It belongs above those of the C library."""
    locks = np.flatnonzero(words >> np.uint64(60) == _GLOBAL_LOCK)
    if not len(locks):
        return words
    modules = words >> np.uint64(_ADDRESS_BITS)
    stack_ends = depths.cumsum(dtype=np.int64)
    changes = np.union1d(np.flatnonzero(modules[1:] != modules[:-1]) + 1, stack_ends)
    own_ends = stack_ends[np.searchsorted(stack_ends, locks, "right")]
    ends = changes[np.searchsorted(changes, np.minimum(locks + 2, own_ends))]
    places = 2 * np.arange(len(words))
    places[locks] = 2 * ends - 1
    plain = words.copy()
    plain[locks] ^= np.uint64(_GLOBAL_LOCK << 60)
    return plain[places.argsort(kind="stable")]


def _count_so_far(marks: Bools, owners: I64, depths: U32) -> tuple[I64, I64]:
    """For each word, the marks in its stack up to and with it; and for each stack, all of them."""
    totals = np.bincount(owners[marks], minlength=len(depths))
    return marks.cumsum() - (totals.cumsum() - totals).repeat(depths), totals
