"""Reads BPF ring buffers in batches, straight from their mappings."""

import mmap
import struct
from typing import Any

import numpy as np

from ebpfprof.arch import PAGE_SIZE
from ebpfprof.capture.kernel.maps import Map
from ebpfprof.common.arrays import Rows

# From include/uapi/linux/bpf.h.
_HEADER_BYTES = 8
_BUSY = 1 << 31
_DISCARDED = 1 << 30
_LENGTH = struct.Struct("<I")


class Ring:
    def __init__(self, ring: Map) -> None:
        self.fd = ring.fd
        self._mask = ring.entries - 1
        consumer = mmap.mmap(ring.fd, PAGE_SIZE)
        # The kernel maps the data twice in a row, so no record wraps.
        size = PAGE_SIZE + 2 * ring.entries
        self._memory = mmap.mmap(ring.fd, size, prot=mmap.PROT_READ, offset=PAGE_SIZE)
        self._consumed = memoryview(consumer).cast("Q")
        self._produced = memoryview(self._memory).cast("Q")
        self.caught_up = True
        """False if the last read stopped at a record that was still being written."""

    def read(self) -> list[bytes]:
        """The records so far, of any sizes."""
        memory, position, end = self._memory, self._consumed[0], self._produced[0]
        records = []
        while position < end:
            at = PAGE_SIZE + (position & self._mask) + _HEADER_BYTES
            (length,) = _LENGTH.unpack_from(memory, at - _HEADER_BYTES)
            if length & _BUSY:
                break
            if length & _DISCARDED:
                length -= _DISCARDED
            else:
                records.append(memory[at : at + length])
            position += (_HEADER_BYTES + length + 7) & ~7
        self._consumed[0] = position
        self.caught_up = position == end
        return records

    def read_array(self, record: np.dtype[Any]) -> Rows:
        """The records so far, if all are of one type whose size is a multiple of 8."""
        position, end = self._consumed[0], self._produced[0]
        if position == end:
            self.caught_up = True
            return np.empty(0, record)
        stride = _HEADER_BYTES + record.itemsize
        count, at = (end - position) // stride, PAGE_SIZE + (position & self._mask)
        # Headers are copied first: the body of a record that was complete by then is complete.
        lengths = np.ndarray(count, np.uint32, self._memory, at, (stride,)).copy()
        busy = np.flatnonzero(lengths & _BUSY)
        ready = int(busy[0]) if len(busy) else count
        bodies = np.ndarray(ready, f"V{record.itemsize}", self._memory, at + _HEADER_BYTES, stride)
        records: Rows = bodies[lengths[:ready] == record.itemsize].view(record)
        self._consumed[0] = position + ready * stride
        self.caught_up = ready == count
        return records
