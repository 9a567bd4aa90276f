"""Reads a running process's memory, and leaves its pages as they are.

`process_vm_readv` pins pages, which unshares those of a forked process; /proc/PID/mem does not.
Only resident pages are read: others would come back from swap, or cost the target page tables.
Any address may be asked for. What cannot be read is zero, or comes from the file that is mapped.
"""

import bisect
import errno
import os
import re
import struct
import time
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ebpfprof.arch import ABI, PAGE_SIZE
from ebpfprof.common.arrays import I64, U8, Bools, runs
from ebpfprof.common.text import c_string
from ebpfprof.worker.snapshot.spans import Spans

PIECE_BYTES = 1 << 19
MAX_READ = 1 << 31
# From Documentation/admin-guide/mm/pagemap.rst.
_PRESENT, _SWAPPED, _FILE_OR_SHARED, _GUARD = (1 << bit for bit in (63, 62, 61, 58))
_LINE = re.compile(r"^(\w+)-(\w+) (....) (\w+) (\w+):(\w+) (\d+) *(.*)$", re.MULTILINE)
_DEVICE = re.compile(r"/dev/(?!zero|shm/|hugepages/)|anon_inode:|/sys/|\[v(var|syscall)")
_LARGEST_SURVEYED = 1 << 40
"""Larger mappings, such as a sanitizer's shadow, would take seconds to look through."""
_REFRESH_PAUSE = 20
"""In proportion to the time that it takes."""
_MIGRATION_PAUSES, _MIGRATION_PAUSE_SECONDS = 100, 0.004
_SURVEY_PAGES = 1 << 16
_NEAR_BYTES = 2 * PAGE_SIZE
"""A gap that is cheaper to read than to skip."""


class Gone(Exception):
    """The process has exited, or has called exec."""


class Region(NamedTuple):
    """A line of /proc/PID/maps."""

    start: int
    end: int
    permissions: str
    offset: int
    file: tuple[int, int]
    """The device and the inode."""
    path: str

    @property
    def anonymous(self) -> bool:
        return not self.file[1]

    @property
    def readable(self) -> bool:
        return self.permissions[0] == "r" and not _DEVICE.match(self.path)

    @property
    def writable(self) -> bool:
        return self.permissions[1] == "w"

    @property
    def private(self) -> bool:
        return self.permissions[3] == "p"


class Residency(NamedTuple):
    anonymous: Spans
    """The private pages that the process has written and that are in RAM."""
    unread: Spans
    """Those that are in swap, and mappings that are too large to look through."""
    guards: Spans
    """Guard pages that lie within a mapping, as below the stacks of glibc 2.42."""


class Memory:
    def __init__(
        self, mem: int, pagemap: int, maps: int, files: Mapping[tuple[int, int], int]
    ) -> None:
        """Descriptors from /proc/PID, and of mapped files by device and inode."""
        self._mem, self._pagemap, self._maps, self._files = mem, pagemap, maps, files
        self._swaps = False
        self.refresh()

    def refresh(self) -> None:
        """Reads the list of mappings again. So does, now and then, a read that goes beyond it."""
        began = time.monotonic()
        try:
            with open(self._maps, "rb", closefd=False) as file:
                file.seek(0)
                lines = _LINE.findall(os.fsdecode(file.read()))
        except ProcessLookupError as error:
            raise Gone from error
        if not lines:
            raise Gone
        self.regions = [
            Region(int(start, 16), int(end, 16), permissions, int(offset, 16), file_id, path)
            for start, end, permissions, offset, major, minor, inode, path in lines
            if int(end, 16) <= ABI.user_space_end
            for file_id in [(os.makedev(int(major, 16), int(minor, 16)), int(inode))]
        ]
        self._readable = [region for region in self.regions if region.readable]
        self._ends = [region.end for region in self._readable]
        now = time.monotonic()
        self._stale_at = now + _REFRESH_PAUSE * (now - began)

    def region_at(self, address: int) -> Region | None:
        """The readable mapping that holds the address."""
        index = bisect.bisect_right(self._ends, address)
        found = self._readable[index] if index < len(self._ends) else None
        return found if found and found.start <= address else None

    def read(self, address: int, size: int) -> bytes:
        address, size = int(address), int(size)
        if 0 < size <= PAGE_SIZE - address % PAGE_SIZE and self.region_at(address):
            entry = os.pread(self._pagemap, 8, address // PAGE_SIZE * 8)
            if int.from_bytes(entry, "little") & _PRESENT:
                self._copy(memoryview(data := bytearray(size)), address)
                return bytes(data)
        return self.array(address, size).tobytes()

    def unpack(self, layout: str, address: int) -> tuple[Any, ...]:
        """As `struct.unpack`."""
        return struct.unpack(layout, self.read(address, struct.calcsize(layout)))

    def word(self, address: int) -> int:
        """A signed one, so that it fits the arrays that hold addresses."""
        return int.from_bytes(self.read(address, 8), "little", signed=True)

    def u32(self, address: int) -> int:
        return int.from_bytes(self.read(address, 4), "little")

    def text(self, address: int, limit: int = 256) -> str:
        """A C string. Only for the names of types, fields and the like."""
        return c_string(self.read(address, limit))

    def array(self, address: int, count: int, dtype: Any = np.uint8) -> np.ndarray:
        """Raises ValueError for a count that only a corrupt heap would give."""
        if not 0 <= int(count) * np.dtype(dtype).itemsize <= MAX_READ:
            raise ValueError("a length is out of range")
        self.read_into(values := np.zeros(count, dtype), address)
        return values

    def read_into(self, values: np.ndarray, address: int) -> None:
        """Leaves the values that cannot be read as they are."""
        address, data = int(address), values.reshape(-1).view(np.uint8).data
        for region, start, end, present in self._stretches(address, address + len(data)):
            part = data[start - address : end - address]
            if present:
                self._copy(part, start)
            elif (file := self._files.get(region.file)) is not None:
                os.preadv(file, [part], region.offset + start - region.start)

    def pieces(self, spans: Spans, size: int = PIECE_BYTES) -> Iterator[tuple[int, I64]]:
        """The address and the aligned words of each piece, in order."""
        for start, end in spans:
            for at in range(start + -start % 8, end - 7, size):
                yield at, self.array(at, min(size, end - at) // 8, np.int64)

    def gather(self, addresses: I64, dtype: Any = np.int64) -> np.ndarray:
        """The value at each address, which need not be aligned. The dtype may be structured."""
        dtype, addresses = np.dtype(dtype), np.asarray(addresses, np.int64)
        values = np.zeros(len(addresses), f"V{dtype.itemsize}")
        order = np.flatnonzero((addresses > 0) & (addresses < ABI.user_space_end))
        order = order[addresses[order].argsort(kind="stable")]
        wanted = addresses[order]
        apart = np.diff(wanted, prepend=0) > _NEAR_BYTES + dtype.itemsize
        for near in runs(apart.cumsum() + wanted // PIECE_BYTES):
            offsets = wanted[near] - (start := int(wanted[near.start]))
            data = self.read(start, int(offsets[-1]) + dtype.itemsize)
            windows: U8 = np.ndarray(int(offsets[-1]) + 1, values.dtype, data, strides=(1,))
            values[order[near]] = windows[offsets]
        return np.frombuffer(values.data, dtype) if len(values) else np.zeros(0, dtype)

    @cached_property
    def residency(self) -> Residency:
        """As it was when first asked for."""
        found: list[list[I64]] = [[np.zeros(0, np.int64)] for _ in Residency._fields]
        for region in (region for region in self._readable if region.private):
            if region.end - region.start > _LARGEST_SURVEYED:
                found[1].append(np.array(region[:2]))
                continue
            for start in range(region.start, region.end, _SURVEY_PAGES * PAGE_SIZE):
                entries = self._entries(start, min(region.end, start + _SURVEY_PAGES * PAGE_SIZE))
                kinds = entries & np.uint64(_PRESENT | _SWAPPED | _FILE_OR_SHARED | _GUARD)
                for borders, kind in zip(
                    found, (_PRESENT, _SWAPPED, _SWAPPED | _GUARD), strict=True
                ):
                    borders.append(start + _borders(kinds == np.uint64(kind)) * PAGE_SIZE)
        return Residency(*(Spans(*np.concatenate(each).reshape(-1, 2).T) for each in found))

    def _entries(self, start: int, end: int) -> np.ndarray:
        """A page that the kernel is moving within RAM seems to be in swap, but only briefly."""
        for _ in range(_MIGRATION_PAUSES):
            entries = self._read_entries(start, end)
            swapped = entries & np.uint64(_SWAPPED | _GUARD) == np.uint64(_SWAPPED)
            if self._swaps or not swapped.any():
                return entries
            time.sleep(_MIGRATION_PAUSE_SECONDS)
        self._swaps = True
        return entries

    def _read_entries(self, start: int, end: int) -> np.ndarray:
        first, last = start // PAGE_SIZE, (end - 1) // PAGE_SIZE
        data = os.pread(self._pagemap, size := (last + 1 - first) * 8, first * 8)
        if len(data) < size:
            raise Gone
        return np.frombuffer(data, np.uint64)

    def _stretches(self, start: int, end: int) -> Iterator[tuple[Region, int, int, bool]]:
        """The readable parts of a range, and whether each is resident. None is in swap."""
        if time.monotonic() > self._stale_at and start < end and not self.region_at(end - 1):
            self.refresh()  # A heap may have grown.
        for index in range(bisect.bisect_right(self._ends, start), len(self._ends)):
            if (region := self._readable[index]).start >= end:
                return
            last = min(end, region.end)
            for low in range(max(start, region.start), last, 2 * PIECE_BYTES):
                high, base = min(last, low + 2 * PIECE_BYTES), low - low % PAGE_SIZE
                states = self._entries(low, high) >> np.uint64(62)
                for pages in runs(states):
                    if (state := int(states[pages.start]) << 62) != _SWAPPED:
                        first, after = (base + n * PAGE_SIZE for n in (pages.start, pages.stop))
                        yield region, max(low, first), min(high, after), bool(state & _PRESENT)

    def _copy(self, data: memoryview, address: int) -> None:
        try:
            if not os.preadv(self._mem, [data], address):
                raise Gone
        except OSError as error:
            if error.errno != errno.EIO:  # It has been unmapped meanwhile.
                raise


def _borders(flags: Bools) -> I64:
    """The start and the end of each stretch of true values, in a row."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False))
