"""Reads words of a target's memory, and leaves its pages as they are.

`process_vm_readv` pins pages, which unshares those of a forked process; /proc/PID/mem does not.
Only resident pages are read: others would come back from swap, or cost the target page tables.
"""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ebpfprof.arch import ABI, PAGE_SIZE
from ebpfprof.capture.process import procfs
from ebpfprof.common.arrays import U64, Bools

_WORD = 8
# From Documentation/admin-guide/mm/pagemap.rst.
_PRESENT, _SWAPPED, _FILE_OR_SHARED = (np.uint64(1 << bit) for bit in (63, 62, 61))
_MAPPING = re.compile(r"^(\w+)-(\w+) r... \w+ \S+ (\d+) *(.*)$", re.MULTILINE)
_DEVICE = re.compile(r"/dev/(?!zero|shm/|hugepages/)|anon_inode:|/sys/")
_UNMAPPED, _ANONYMOUS, _FILE = range(3)


class Words(NamedTuple):
    values: U64
    """0 where nothing was read, which is right for a page that was never touched."""
    unmapped: Bools
    """No readable memory is there, or only a device's."""
    paged_out: Bools
    """The value is in swap or in a file, and was left there."""


class ResidentMemory:
    def __init__(self, tid: int, memory: int, pagemap: int) -> None:
        self._tid, self._memory, self._pagemap = tid, memory, pagemap

    def read(self, addresses: U64) -> Words:
        """The aligned words at these addresses. Raises OSError if the process has gone."""
        pages, of_word = np.unique(addresses // np.uint64(PAGE_SIZE), return_inverse=True)
        of_word = of_word.reshape(addresses.shape)
        entries, possible = np.zeros(len(pages), np.uint64), pages < ABI.user_space_end // PAGE_SIZE
        entries[possible] = _gather(self._pagemap, pages[possible])[0]
        present, swapped = entries & _PRESENT != 0, entries & _SWAPPED != 0
        kinds = np.full(len(pages), _ANONYMOUS)
        unclear = ~(present | swapped) | (entries & _FILE_OR_SHARED != 0)
        if unclear.any():
            kinds[unclear] = self._kinds(pages[unclear] * np.uint64(PAGE_SIZE))
        unmapped = (kinds == _UNMAPPED)[of_word]
        wanted = present[of_word] & ~unmapped
        values = np.zeros(addresses.shape, np.uint64)
        values[wanted], unmapped[wanted] = _gather(self._memory, addresses[wanted] // _WORD)
        return Words(values, unmapped, (swapped | (~present & (kinds == _FILE)))[of_word])

    def _kinds(self, addresses: U64) -> U64:
        starts, ends, kinds = self._mappings
        nearest = starts.searchsorted(addresses, "right") - 1
        return np.where(addresses < ends[nearest], kinds[nearest], _UNMAPPED)

    @cached_property
    def _mappings(self) -> U64:
        """Starts, ends and kinds. An empty one comes first, so every address has one below it."""
        if not (maps := procfs.read(self._tid, "maps")):
            raise ProcessLookupError
        rows = [
            (int(start, 16), int(end, 16), _ANONYMOUS if inode == "0" else _FILE)
            for start, end, inode, path in _MAPPING.findall(maps)
            if not _DEVICE.match(path)
        ]
        return np.array([(0, 0, _UNMAPPED), *rows], np.uint64).T


@contextmanager
def resident_memory(tid: int) -> Iterator[ResidentMemory]:
    """For one look: it remembers the mappings."""
    with ExitStack() as cleanup:
        files = [cleanup.enter_context(open(f"/proc/{tid}/{n}", "rb")) for n in ("mem", "pagemap")]
        yield ResidentMemory(tid, *(file.fileno() for file in files))


def _gather(fd: int, indexes: U64) -> tuple[U64, Bools]:
    """A file's words, and which could not be read. No read crosses the border of a page."""
    wanted, places = np.unique(indexes.astype(np.int64), return_inverse=True)
    values, failed = np.zeros(len(wanted), np.uint64), np.zeros(len(wanted), np.bool_)
    firsts = np.flatnonzero(np.diff(wanted // (PAGE_SIZE // _WORD), prepend=-1)).tolist()
    for first, end in zip(firsts, [*firsts[1:], len(wanted)], strict=False):
        offsets = wanted[first:end] - wanted[first]
        size = (int(offsets[-1]) + 1) * _WORD
        try:
            data = os.pread(fd, size, int(wanted[first]) * _WORD)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            failed[first:end] = True
            continue
        if len(data) < size:
            raise ProcessLookupError
        values[first:end] = np.frombuffer(data, np.uint64)[offsets]
    return values[places], failed[places]
