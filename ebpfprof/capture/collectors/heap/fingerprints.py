"""Looks at a target's blocks from outside. Only hashes of their contents leave this module."""

import numpy as np

from ebpfprof.arch import PAGE_SIZE
from ebpfprof.capture.collectors.heap.allocators import Allocator
from ebpfprof.capture.collectors.heap.survivors import WORDS, Inspection
from ebpfprof.capture.process.resident import ResidentMemory, resident_memory
from ebpfprof.common.arrays import U64, Bools, Rows

_WORD = np.uint64(8)
# The flags in the size of a glibc chunk, from malloc/malloc.c.
_PREV_INUSE, _IS_MMAPPED, _SIZE = np.uint64(1), np.uint64(2), ~np.uint64(7)
# musl's mallocng keeps a slot's index and offset in the three bytes before it; free spoils them.
_MUSL_HEADER = np.uint64(0xFFFFFF << 40)
_HEADER_WORDS = 2


def inspect(tid: int, blocks: Rows, factor: int) -> Inspection:
    """Raises OSError if the process cannot be read at all."""
    addresses = blocks["address"]
    glibc, musl = (blocks["allocator"] == kind for kind in (Allocator.GLIBC, Allocator.MUSL))
    columns = np.arange(-_HEADER_WORDS, WORDS)
    first = -np.where(glibc, _HEADER_WORDS, musl)
    end = np.clip(blocks["size"] // _WORD, 1, WORDS).astype(np.int64)
    own = (columns >= first[:, None]) & (columns < end[:, None])
    with resident_memory(tid) as memory:
        found = memory.read(addresses[:, None] + (columns * own).astype(np.uint64) * _WORD)
        values, paged_out = found.values * own, np.count_nonzero(found.paged_out, axis=1) > 0
        previous_size, header, words = values[:, 0], values[:, 1], values[:, _HEADER_WORDS:]

        expected = np.where(blocks["fingerprinted"], blocks["header"], header)
        mask = np.where(glibc, ~_PREV_INUSE, np.where(musl, _MUSL_HEADER, np.uint64(0)))
        # A continued chunk may have grown in place. The checks of its end then vouch for its size.
        grown = glibc & blocks["continued"] & (header & _SIZE > expected & _SIZE)
        mask[grown] &= ~_SIZE
        freed = found.unmapped.any(axis=1) | ((header ^ expected) & mask != 0)
        mapped = grown & ~freed & (header & _IS_MMAPPED != 0)
        ends = addresses[mapped] - _HEADER_WORDS * _WORD + (header[mapped] & _SIZE)
        freed[mapped] = memory.read(ends - _WORD).unmapped | (ends % np.uint64(PAGE_SIZE) != 0)
        chunks = glibc & ~freed & ~paged_out & (header & _IS_MMAPPED == 0)
        freed[chunks], paged_out[chunks] = _merged(
            memory, addresses[chunks] - _WORD, header[chunks], previous_size[chunks]
        )
        # Or it has grown again since its header was read, and its old end now holds data.
        doubt = chunks & freed & blocks["continued"]
        freed[doubt] = memory.read(addresses[doubt] - _WORD).values <= header[doubt] | _PREV_INUSE

    hashes = (words ^ words >> np.uint64(29)) * np.uint64(factor) >> np.uint64(32)
    return Inspection(hashes.astype(np.uint32), header.copy(), freed & ~paged_out, paged_out)


def _merged(
    memory: ResidentMemory, at: U64, header: U64, previous_size: U64
) -> tuple[Bools, Bools]:
    """glibc leaves a chunk as it was when it merges it with a free one before it. Then the next
    chunk says that it is free, or the one before has outgrown the size that this one remembers.

    Returns which are freed, and for which the answer is paged out.
    """
    following, _, paged_out = memory.read(at + (header & _SIZE))
    freed: Bools = following & _PREV_INUSE == 0
    doubt = np.flatnonzero(~freed & (header & _PREV_INUSE == 0))
    at, header, previous_size = at[doubt], header[doubt], previous_size[doubt]
    before, _, paged_out[doubt] = memory.read(at - previous_size)
    # The target runs on, and may just have split or taken the chunk before.
    again = memory.read(np.stack([at, at - _WORD])).values
    steady = (again[0] == header) & (again[1] == previous_size)
    freed[doubt] = (before & _SIZE != previous_size) & steady
    return freed, paged_out
