"""Array idioms that the store and the queries share."""

from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from ebpfprof.common.arrays import I64

Array = TypeVar("Array", bound=np.ndarray[Any, Any])


def with_room(array: Array, length: int) -> Array:
    """The array, or a copy padded with zeros, so that appending takes amortised constant time."""
    if length <= len(array):
        return array
    grown = np.zeros(max(length, len(array) * 3 // 2), array.dtype)
    grown[: len(array)] = array
    return grown  # type: ignore[return-value]


def extended(array: Array, start: int, values: np.ndarray[Any, Any]) -> Array:
    """The array, or a longer copy, with these values from `start` on."""
    array = with_room(array, start + len(values))
    array[start : start + len(values)] = values
    return array


def sum_by(index: I64, values: I64, length: int) -> I64:
    """Exact sums; `np.bincount` would round them to 53 bits."""
    sums = np.zeros(length, np.int64)
    np.add.at(sums, index, values)
    return sums


def sort_with_order(keys: I64) -> tuple[I64, I64]:
    """The sorted keys, and where each came from."""
    bits = len(keys).bit_length()
    if bits < 9 or int(keys.view(np.uint64).max()) >> (63 - bits):
        order = keys.argsort()
        return keys[order], order
    # numpy sorts values several times faster than it sorts indexes, so let each carry its own.
    packed = keys << bits
    packed |= np.arange(len(keys))
    packed.sort()
    return packed >> bits, packed & ((1 << bits) - 1)


def distinct(keys: I64) -> tuple[I64, I64]:
    """The sorted distinct keys, and each key's place among them. Lighter than `np.unique`."""
    ordered, order = sort_with_order(keys)
    first = np.ones(len(keys), np.bool_)
    np.not_equal(ordered[1:], ordered[:-1], out=first[1:])
    places = np.empty(len(keys), np.int64)
    places[order] = first.cumsum() - 1
    return ordered[first], places


def by_depth(depth: I64) -> list[I64]:
    """For each depth from 0 to the greatest, the indexes that have it."""
    counts = np.bincount(depth)
    # numpy sorts 16-bit keys by radix, several times faster.
    order = depth.astype(np.uint16 if len(counts) <= 1 << 16 else np.int64).argsort(kind="stable")
    return [order[start:end] for start, end in pairwise([0, *counts.cumsum().tolist()])]
