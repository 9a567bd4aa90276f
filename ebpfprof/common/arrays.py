"""Names for numpy's array types, and the ways to cut arrays up that several packages need."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

I32 = np.ndarray[Any, np.dtype[np.int32]]
F64 = np.ndarray[Any, np.dtype[np.float64]]
U8 = np.ndarray[Any, np.dtype[np.uint8]]
U16 = np.ndarray[Any, np.dtype[np.uint16]]
U32 = np.ndarray[Any, np.dtype[np.uint32]]
U64 = np.ndarray[Any, np.dtype[np.uint64]]
I64 = np.ndarray[Any, np.dtype[np.int64]]
Bools = np.ndarray[Any, np.dtype[np.bool_]]
Rows = np.ndarray[Any, np.dtype[np.void]]
"""An array with a structured dtype."""


def ranges(starts: I64, lengths: I64) -> I64:
    """`range(start, start + length)` for each pair, in a row."""
    values: I64 = (starts - lengths.cumsum() + lengths).repeat(lengths)
    values += np.arange(len(values))
    return values


def runs(values: I64) -> Iterator[slice]:
    """The stretches of equal values."""
    if len(values):
        borders = (np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()
        for start, end in pairwise([0, *borders, len(values)]):
            yield slice(start, end)


def batches(sizes: I64, limit: int = 1 << 18) -> Iterator[slice]:
    """Stretches whose sizes add up to about `limit`, which bounds the memory for work on each."""
    return runs(sizes.cumsum() // limit)
