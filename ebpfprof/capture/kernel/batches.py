"""Reads and changes many entries of a BPF hash map with one system call."""

import ctypes
import errno
from collections.abc import Iterator
from typing import Any

import numpy as np

from ebpfprof.capture.kernel.libbpf import checked, library
from ebpfprof.capture.kernel.maps import Map

Array = np.ndarray[Any, Any]

_BATCH = 16384


def batches(source: Map, *, delete: bool = False) -> Iterator[tuple[Array, Array]]:
    """The keys and values, piece by piece. Yields at least once."""
    lib = library()
    read = lib.bpf_map_lookup_and_delete_batch if delete else lib.bpf_map_lookup_batch
    place, start = ctypes.c_uint64(), None
    while True:
        keys, values = np.empty(_BATCH, source.key), np.empty(_BATCH, source.value)
        count = ctypes.c_uint32(_BATCH)
        pointers = keys.ctypes, values.ctypes, ctypes.byref(count)
        result = read(source.fd, start, ctypes.byref(place), *pointers, None)
        if result != -errno.ENOENT:
            checked(result)
        yield keys[: count.value], values[: count.value]
        if result:
            return
        start = ctypes.byref(place)


def entries(source: Map, *, delete: bool = False) -> tuple[Array, Array]:
    keys, values = zip(*batches(source, delete=delete), strict=True)
    return np.concatenate(keys, dtype=source.key), np.concatenate(values, dtype=source.value)


def put_all(target: Map, keys: Array, values: Array) -> int:
    """How many of the first entries found room."""
    keys, values = np.ascontiguousarray(keys), np.ascontiguousarray(values)
    count = ctypes.c_uint32(len(keys))
    pointers = keys.ctypes, values.ctypes, ctypes.byref(count)
    result = library().bpf_map_update_batch(target.fd, *pointers, None)
    if result not in (-errno.E2BIG, -errno.ENOMEM):
        checked(result)
    return count.value


def delete_all(target: Map, keys: Array) -> None:
    keys = np.ascontiguousarray(keys)
    while len(keys):
        count = ctypes.c_uint32(len(keys))
        result = library().bpf_map_delete_batch(target.fd, keys.ctypes, ctypes.byref(count), None)
        # The kernel stops at a key that has gone.
        if result != -errno.ENOENT:
            checked(result)
        keys = keys[count.value + 1 :]
