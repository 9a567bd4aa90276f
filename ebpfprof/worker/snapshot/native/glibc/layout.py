"""Finds glibc's malloc in a binary, with no need of symbols, and tells which variant it is."""

import re
import struct
from typing import NamedTuple

from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.snapshot.heap import Unreadable
from ebpfprof.worker.snapshot.native._shared import LARGEST_SEARCHED, constants

# From malloc/malloc.c. A chunk starts with the size of a free predecessor, and then its own.
HEADER = 16
SMALLEST_CHUNK = 32
PREV_INUSE, IS_MMAPPED, NON_MAIN_ARENA = 1, 2, 4
FLAGS = 15

_OLDEST, _NEWEST = 17, 43
_VERSION = re.compile(rb"\0glibc 2\.(\d+)[.\d]*\0")
# The initial value of `mp_`: three thresholds, `arena_test`, next to nothing, and `n_mmaps_max`.
_PARAMETERS = re.compile(
    re.escape(struct.pack("4q", 1 << 17, 1 << 17, 1 << 17, 8)) + rb"[\0-\x03]{12,48}?\0\0\x01\0"
)


class Layout(NamedTuple):
    """Addresses are the file's."""

    name: str
    data: tuple[int, int]
    """The address and the size of the initialized variables."""
    parameters: int
    """The address of `mp_`."""
    mmap_counters: int
    """The address of `mp_.n_mmaps`."""
    masked_links: bool
    """From 2.32, the links of the tcache and the fast bins are mixed with their own addresses."""


def find_layout(elf: ElfFile) -> Layout | None:
    for segment in elf.segments[:0:-1]:
        if segment.executable or segment.size > LARGEST_SEARCHED:
            continue
        if found := _PARAMETERS.search(elf.read(segment.address, segment.size)):
            return _variant(elf, (segment.address, segment.size), found)
    return None


def _variant(elf: ElfFile, data: tuple[int, int], parameters: re.Match[bytes]) -> Layout | None:
    """A static program does not say its version, but malloc's messages tell what it has."""
    text = constants(elf)
    if b"free(): invalid pointer" not in text:
        return None
    version = _VERSION.search(text)
    name = f"glibc 2.{int(version[1])}" if version else "glibc"
    if version and not _OLDEST <= int(version[1]) <= _NEWEST:
        raise Unreadable(f"it is {name}, and only 2.{_OLDEST} to 2.{_NEWEST} are known")
    first, after = (data[0] + offset for offset in parameters.span())
    return Layout(name, data, first, after - 8, b"unaligned tcache chunk" in text)
