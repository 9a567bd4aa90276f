"""Looks at a target's blocks from outside. Only hashes of their contents leave this module."""

import ctypes
import errno
from typing import NamedTuple

import numpy as np

from ebpfprof.arrays import U32, U64, Bools, Rows
from ebpfprof.collectors.heap.allocators import Allocator

WORDS = 8
_WORD = np.uint64(8)
_IOV_MAX = 1024
# The flags in the size of a glibc chunk, from malloc/malloc.c.
_PREV_INUSE, _IS_MMAPPED, _SIZE = np.uint64(1), np.uint64(2), ~np.uint64(7)
# musl's mallocng keeps a slot's index and offset in the three bytes before it; free spoils them.
_MUSL_HEADER = np.uint64(0xFFFFFF << 40)

_libc = ctypes.CDLL(None, use_errno=True)
_libc.process_vm_readv.restype = ctypes.c_ssize_t
_libc.process_vm_readv.argtypes = [ctypes.c_ulong] * 6


class Inspection(NamedTuple):
    words: U32
    """As `take_fingerprint` in bpf/heap_blocks.h hashes them."""
    header: U64
    freed: Bools
    """It cannot be read, or the allocator's own records say so."""


def inspect(pid: int, blocks: Rows, factor: int) -> Inspection:
    """Raises OSError if the process cannot be read at all."""
    addresses = blocks["address"]
    glibc, musl = (blocks["allocator"] == kind for kind in (Allocator.GLIBC, Allocator.MUSL))
    before = np.where(glibc, 2, musl).astype(np.uint64)
    counts = np.clip(blocks["size"] // _WORD, 1, WORDS).astype(np.uint64)
    memory, readable = _read(
        pid, addresses - before * _WORD, before + counts, 2 - before, 2 + WORDS
    )
    previous_size, header, words = memory[:, 0], memory[:, 1], memory[:, 2:]

    expected = np.where(blocks["fingerprinted"], blocks["header"], header)
    mask = np.where(glibc, ~_PREV_INUSE, np.where(musl, _MUSL_HEADER, np.uint64(0)))
    freed = ~readable | ((header ^ expected) & mask != 0)
    chunks = glibc & ~freed & (header & _IS_MMAPPED == 0)
    freed[chunks] = _merged(pid, addresses[chunks] - _WORD, header[chunks], previous_size[chunks])

    hashes = (words ^ words >> np.uint64(29)) * np.uint64(factor) >> np.uint64(32)
    return Inspection(hashes.astype(np.uint32), header.copy(), freed)


def _merged(pid: int, at: U64, header: U64, previous_size: U64) -> Bools:
    """glibc leaves a chunk as it was when it merges it with a free one before it. Then the next
    chunk says that it is free, or the one before has outgrown the size that this one remembers."""
    freed: Bools = _words_at(pid, at + (header & _SIZE)) & _PREV_INUSE == 0
    doubt = np.flatnonzero(~freed & (header & _PREV_INUSE == 0))
    at, header, previous_size = at[doubt], header[doubt], previous_size[doubt]
    outgrown = _words_at(pid, at - previous_size) & _SIZE != previous_size
    # The target runs on, and may just have split or taken the chunk before.
    steady = (_words_at(pid, at) == header) & (_words_at(pid, at - _WORD) == previous_size)
    freed[doubt] = outgrown & steady
    return freed


def _words_at(pid: int, addresses: U64) -> U64:
    ones = np.ones(len(addresses), np.uint64)
    return _read(pid, addresses, ones, ones - 1, 1)[0][:, 0]


def _read(pid: int, addresses: U64, counts: U64, columns: U64, width: int) -> tuple[U64, Bools]:
    """A row of `width` words for each address, with `counts` words read into it at `columns`."""
    memory = np.zeros((len(addresses), width), np.uint64)
    readable = np.ones(len(addresses), np.bool_)
    places = np.arange(len(addresses), dtype=np.uint64) * np.uint64(width) + columns
    local = np.stack([places * _WORD + np.uint64(memory.ctypes.data), counts * _WORD], 1)
    remote = np.stack([addresses, counts * _WORD], 1)
    ends = np.append(0, (counts * _WORD).astype(np.int64).cumsum())
    first = 0
    while count := min(len(addresses) - first, _IOV_MAX):
        vectors = local[first:].ctypes.data, count, remote[first:].ctypes.data, count
        copied = _libc.process_vm_readv(pid, *vectors, 0)
        if copied < 0 and (number := ctypes.get_errno()) != errno.EFAULT:
            raise OSError(number, errno.errorcode[number])
        reached = int(np.searchsorted(ends, ends[first] + max(copied, 0), "right")) - 1
        if reached < first + count:
            readable[reached] = False
            reached += 1
        first = reached
    return memory, readable
