"""Walks many linked lists at once."""

import struct
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64, Bools
from ebpfprof.runtimes.erlang.heap.layout import WORD
from ebpfprof.worker.snapshot.memory import Memory

_FEW = 48
"""For fewer lists a Python loop is faster than numpy."""
_CHUNK = 1 << 14
_CACHED_CHUNKS = 256
_MOST_NODES = 1 << 20


class Nodes(NamedTuple):
    lists: I64
    """The index of each node's list."""
    addresses: I64
    words: I64
    cut: Bools
    """For each list: it goes on beyond these nodes."""


def walk(memory: Memory, heads: I64, words: int, link: int, most: int) -> Nodes:
    """Reads `words` of up to `most` nodes of each list. Word `link` points to the next node, and a
    list ends at zero or at its head."""
    lists = np.flatnonzero(heads)
    at, steps, left = heads[lists], 0, _MOST_NODES + len(lists)
    found = [(lists[:0], at[:0], np.zeros((0, words), np.int64))]
    while len(lists) >= _FEW and steps < most and left > 0:
        rows = memory.gather(at, (np.int64, (words,)))
        found.append((lists, at, rows))
        steps, left = steps + 1, left - len(lists)
        more = (rows[:, link] != 0) & (rows[:, link] != heads[lists])
        lists, at = lists[more], rows[more, link]
    cut = np.zeros(len(heads), np.bool_)
    cut[lists] = True
    if len(lists) < _FEW:
        walker = _Walker(memory, words, link)
        for number, address in zip(lists.tolist(), at.tolist(), strict=True):
            addresses, rows = walker.walk(address, int(heads[number]), min(most - steps, left))
            if len(addresses):
                found.append((np.full(len(addresses), number), addresses, rows))
                cut[number], left = rows[-1, link] not in (0, heads[number]), left - len(addresses)
    numbers, addresses, rows = map(np.concatenate, zip(*found, strict=True))
    return Nodes(numbers, addresses, rows, cut)


class _Walker:
    def __init__(self, memory: Memory, words: int, link: int) -> None:
        self._words, self._link = words, link
        size = _CHUNK + WORD * words
        self._chunk = lru_cache(_CACHED_CHUNKS)(lambda start: memory.read(start, size))

    def walk(self, address: int, head: int, most: int) -> tuple[I64, I64]:
        addresses, data = [], bytearray()
        size, following = WORD * self._words, struct.Struct(f"{WORD * self._link}xq").unpack_from
        for _ in range(most):
            chunk, offset = self._chunk(address & -_CHUNK), address % _CHUNK
            addresses.append(address)
            data += chunk[offset : offset + size]
            (address,) = following(chunk, offset)
            if address in (0, head):
                break
        return np.array(addresses, np.int64), np.frombuffer(data, np.int64).reshape(-1, self._words)
