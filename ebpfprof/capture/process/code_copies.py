"""Recognises a copy of a binary's code that a program has put in the original's place.

The file's other mappings suggest which file and which part of it, and the bytes decide.
"""

import bisect
import functools
import os
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ebpfprof.arch import PAGE_SIZE
from ebpfprof.capture.kernel.sideband import Mapped
from ebpfprof.capture.process import procfs
from ebpfprof.capture.process.binaries import Binaries, Binary
from ebpfprof.capture.process.space import AddressSpace, Mapping
from ebpfprof.common.arrays import U8
from ebpfprof.common.files import open_regular
from ebpfprof.common.remote.mounts import is_remote

_LARGEST = 1 << 30
_MOST_OFFSET = 1 << 62
"""A process may map a file at an offset that no read accepts."""
_COMPARED_PAGES = 16
_MOST_PATCHED = 0.05
"""The share of a page's bytes that a debugger or the program itself may have changed."""
_NEAR = 64
"""How many mappings to look at on each side. A binary has far fewer segments."""
_PRESENT = np.uint64(1 << 63)  # See Documentation/admin-guide/mm/pagemap.rst.
_NAMELESS = ("/memfd:", "/anon_hugepage")

_Guess = tuple[Binary, int]
"""A binary, and the address at which its offset 0 would be."""


def identify(mapped: Mapped, space: AddressSpace, binaries: Binaries) -> Mapping:
    """What code lies in a new mapping. `space` is what the process had mapped until then."""
    binary = binaries.for_mapping(mapped)
    # A copy in a memfd or on hugetlbfs may begin with the ELF header.
    may_be_copy = binary is None or (not mapped.offset and mapped.path.endswith(" (deleted)"))
    if may_be_copy and (original := _original_of(mapped, space, binaries)):
        return original
    return Mapping(mapped.start, mapped.end, mapped.start - mapped.offset if binary else 0, binary)


def _original_of(mapped: Mapped, space: AddressSpace, binaries: Binaries) -> Mapping | None:
    if mapped.inode and is_remote(mapped.device, mapped.tid):
        return None
    anonymous = Mapping(mapped.start, mapped.end, 0, None)
    replaced = [(old.binary, old.origin) for old in space.displaced_by(anonymous) if old.binary]
    # A JIT maps code thousands of times a second, but not in the place of a file. In a process that
    # is new to us, whose mappings come in ascending order, that place is not known.
    first_look = not space.mappings or space.mappings[-1].end <= mapped.start
    if not (replaced or first_look) or mapped.end - mapped.start > _LARGEST:
        return None
    try:
        guesses = list(dict.fromkeys(_guesses(mapped, space, binaries)))
        pages = _sample_pages(mapped) if guesses else {}
        scores = {guess: _differences(pages, *guess) for guess in guesses}
    except OSError:
        return None
    if pages:
        alike = [g for g in guesses if np.median(scores[g]) <= _MOST_PATCHED]
        found = min(alike, key=lambda guess: sum(scores[guess]), default=None)
    else:  # It has yet to copy the code back, and its mprotect will report the mapping again.
        found = next((guess for guess in replaced if guess in guesses), None)
    return found and anonymous._replace(binary=found[0], origin=found[1])


def _guesses(mapped: Mapped, space: AddressSpace, binaries: Binaries) -> Iterator[_Guess]:
    maps = _memory_map(mapped.pid, mapped.tid, mapped.time)
    files, everything = maps.files, maps.everything
    place = bisect.bisect_right(files, mapped.start, key=lambda each: each.end)
    below, above = files[max(0, place - _NEAR) : place], files[place : place + _NEAR]
    before = [each for each in below if each.inode != mapped.inode][-1:]
    after = [each for each in above if each.inode != mapped.inode and each.offset][:1]
    known = [mapping for mapping in space.mappings if mapping.start <= mapped.start <= mapping.end]
    for neighbour in (*before, *after):
        if neighbour not in maps.binaries:
            maps.binaries[neighbour] = binaries.for_mapping(neighbour)
        if binary := maps.binaries[neighbour]:
            # Segments lie at a distance from their offsets that can differ from one to the next.
            end = neighbour.offset + neighbour.end - neighbour.start
            offsets = (end, end - PAGE_SIZE) if neighbour in before else (0,)
            origins = maps.origins[neighbour.inode][:_NEAR]
            origins += [mapped.start - offset for offset in offsets]
            origins += [m.origin for m in known if m.binary is binary and m.start < mapped.start]
            yield from ((binary, origin) for origin in origins)
    code = procfs.stat(mapped.pid).code
    if everything and code.start < mapped.end and mapped.start < code.stop:
        # libhugetlbfs can replace every segment of the executable.
        yield from ((m.binary, m.origin) for m in known if m.binary)
        if binary := binaries.at_path(f"/proc/{mapped.tid}/exe"):
            yield from ((binary, origin) for origin in (everything[0].start, mapped.start))


class _MemoryMap:
    """One read of /proc/PID/maps. Mappings from the same read have one time, and so share it."""

    def __init__(self, pid: int, tid: int, time: int) -> None:
        self.everything = procfs.mappings(pid, tid, time)
        self.files = [m for m in self.everything if m.inode and not m.path.startswith(_NAMELESS)]
        self.origins: defaultdict[int, list[int]] = defaultdict(list)
        for each in self.files:
            self.origins[each.inode].append(each.start - each.offset)
        self.binaries: dict[Mapped, Binary | None] = {}


_memory_map = functools.lru_cache(maxsize=1)(_MemoryMap)


def _sample_pages(mapped: Mapped) -> dict[int, U8]:
    """By address, without those that are blank. None is read that would have to be allocated."""
    addresses = np.arange(mapped.start, mapped.end, PAGE_SIZE)
    if mapped.inode:
        source = open_regular(f"/proc/{mapped.tid}/map_files/{mapped.start:x}-{mapped.end:x}")
        shift = mapped.offset - mapped.start
    else:
        with open(f"/proc/{mapped.tid}/pagemap", "rb", buffering=0) as file:
            entries = os.pread(file.fileno(), 8 * len(addresses), 8 * (mapped.start // PAGE_SIZE))
        addresses = addresses[np.flatnonzero(np.frombuffer(entries, np.uint64) & _PRESENT)]
        source, shift = os.open(f"/proc/{mapped.tid}/mem", os.O_RDONLY), 0
    try:
        places = np.linspace(0, len(addresses) - 1, min(len(addresses), _COMPARED_PAGES), dtype=int)
        pages = {address: _page(source, address + shift) for address in addresses[places].tolist()}
    finally:
        os.close(source)
    return {address: page for address, page in pages.items() if page.any()}


def _differences(pages: dict[int, U8], binary: Binary, origin: int) -> list[float]:
    """For each page, the share of its bytes that differ. Zeros may be what was not copied."""
    shares = []
    for address, page in pages.items():
        original = np.zeros_like(page)
        if binary.fd is not None:
            original = _page(binary.fd, address - origin)
        differing = np.count_nonzero((page != original) & (page != 0))
        shares.append(float(differing / np.count_nonzero(page)))
    return shares


def _page(fd: int, offset: int) -> U8:
    data = os.pread(fd, PAGE_SIZE, offset) if 0 <= offset < _MOST_OFFSET else b""
    return np.frombuffer(data.ljust(PAGE_SIZE, b"\0"), np.uint8)
