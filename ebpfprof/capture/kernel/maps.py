"""A BPF map, with keys and values as numpy types."""

import ctypes
import errno
import mmap
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ebpfprof.capture.kernel.libbpf import checked, library
from ebpfprof.capture.kernel.release import read_setting

_PERCPU_TYPES = (5, 6)
_ALLOCATION_TRIES = 3


class Map:
    def __init__(
        self, fd: int, map_type: int, entries: int, key: np.dtype[Any], value: np.dtype[Any]
    ) -> None:
        self.fd = fd
        self.entries = entries
        self.key = key
        self.value = value
        self._per_cpu = map_type in _PERCPU_TYPES

    def get(self, key: Any) -> Any:
        """The value, or None; for a per-CPU map, an array of them."""
        values = np.empty(library().libbpf_num_possible_cpus() if self._per_cpu else 1, self.value)
        result = library().bpf_map_lookup_elem(self.fd, pack(key, self.key), values.ctypes.data)
        if result == -errno.ENOENT:
            return None
        checked(result)
        return values if self._per_cpu else values[0]

    def put(self, key: Any, value: Any) -> None:
        """Takes a number, a numpy value, bytes, or members by name. What is left out is zero."""
        packed = pack(key, self.key), pack(value, self.value)
        # A map that is not preallocated draws on a small pool, which is refilled behind us.
        for _ in range(_ALLOCATION_TRIES):
            result = library().bpf_map_update_elem(self.fd, *packed, 0)
            if result != -errno.ENOMEM:
                break
            os.sched_yield()
        checked(result)

    def delete(self, key: Any) -> None:
        library().bpf_map_delete_elem(self.fd, pack(key, self.key))

    def __iter__(self) -> Iterator[Any]:
        """The keys, all read before the first is returned."""
        keys: dict[bytes, None] = {}
        key, previous = ctypes.create_string_buffer(self.key.itemsize), None
        # The kernel starts again from the first key when the previous one has been deleted.
        for _ in range(2 * self.entries):
            if library().bpf_map_get_next_key(self.fd, previous, key):
                break
            previous = key.raw
            keys[previous] = None
        return iter(np.frombuffer(b"".join(keys), self.key))

    def view(self) -> np.ndarray[Any, Any]:
        """The entries of a mappable array, shared with the kernel."""
        memory = mmap.mmap(self.fd, self.entries * self.value.itemsize)
        memory.madvise(mmap.MADV_DONTFORK)
        return np.frombuffer(memory, self.value)

    def memory_bytes(self) -> int:
        """By the kernel's account. Before 6.4 that counts a hash map as if it were full."""
        info = read_setting(f"/proc/self/fdinfo/{self.fd}")
        return int(info.partition("memlock:")[2].split()[0])


def pack(value: Any, dtype: np.dtype[Any]) -> bytes:
    if isinstance(value, bytes):
        return value.ljust(dtype.itemsize, b"\0")
    packed = np.zeros(1, dtype)
    if isinstance(value, Mapping):
        for member, part in value.items():
            packed[member] = part
    else:
        packed[0] = value
    return packed.tobytes()
