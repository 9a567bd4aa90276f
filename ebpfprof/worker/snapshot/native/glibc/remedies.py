"""Tells from where a heap's free memory lies what would give it back."""

from collections.abc import Sequence

import numpy as np

from ebpfprof.arch import PAGE_SIZE
from ebpfprof.common import text
from ebpfprof.common.arrays import I64
from ebpfprof.worker.snapshot.native._shared import FRAGMENTED
from ebpfprof.worker.snapshot.objects import slices, union
from ebpfprof.worker.snapshot.spans import Spans

SMALLER_TCACHES = (
    "Most of it is in the threads' own caches, which malloc_trim(0) reaches only if they are made "
    "smaller, as by GLIBC_TUNABLES=glibc.malloc.tcache_count=1. Or use fewer threads."
)
_DEFAULT_TRIM_THRESHOLD = 128 << 10
_FEW_ARENAS = 2


def unused_pages(addresses: I64, sizes: np.ndarray) -> Spans:
    """The pages that none of these blocks lies in."""
    starts, ends = [np.zeros(1, np.int64)], []
    for part in slices(len(addresses)):
        after = addresses[part] + sizes[part].astype(np.int64)
        following = addresses[part.start + 1 : part.stop + 1]
        wide = np.flatnonzero(following - after[: len(following)] >= PAGE_SIZE)
        starts.append(after[wide])
        ends.append(following[wide])
    starts.append(addresses[-1:] + sizes[-1:].astype(np.int64))
    ends += [addresses[:1], np.array([1 << 61])]
    first, last = np.sort(np.concatenate(starts)), np.sort(np.concatenate(ends))
    return Spans(first + -first % PAGE_SIZE, last - last % PAGE_SIZE)


def remedy(
    free_bytes: int, idle: Spans, arenas: Sequence[Spans], tops: Spans, trim_threshold: int
) -> str:
    """`idle` is the resident pages that hold no block."""
    idle &= union(arenas)
    in_arenas = sorted((idle & arena).size for arena in arenas)
    trimmed = text.size((idle - (tops - arenas[0])).size)
    if 2 * idle.size < free_bytes:
        return FRAGMENTED
    if 2 * (idle & tops).size > idle.size and trim_threshold > _DEFAULT_TRIM_THRESHOLD:
        return (
            "Most of it is at the ends of the heaps, which are trimmed only beyond "
            f"{text.size(trim_threshold)}. Set MALLOC_TRIM_THRESHOLD_={_DEFAULT_TRIM_THRESHOLD} "
            "(M_TRIM_THRESHOLD), at the cost of more system calls."
        )
    if 3 * sum(in_arenas[:-_FEW_ARENAS]) > idle.size:
        return (
            f"It is spread over {len(arenas)} arenas, and a thread reuses only its own. Set "
            f"MALLOC_ARENA_MAX={_FEW_ARENAS}, at the cost of more waiting for malloc's locks, or "
            f"call malloc_trim(0), which would give back about {trimmed}."
        )
    return (
        "It lies between blocks in use, where free() does not give it back. A call of "
        f"malloc_trim(0) after large frees would give back about {trimmed}."
    )
