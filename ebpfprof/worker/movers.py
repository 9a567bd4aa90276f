"""Judges a binary's calls that map memory.

A mover replaces a fixed range and makes it executable. It does so either with `mremap`, from a copy
that is ready, or with `mmap`, after which it copies the code back.
"""

import mmap
from bisect import bisect_left
from collections.abc import Iterator

from ebpfprof.arch.machine_code import MemoryCall

# From include/uapi/asm-generic/mman-common.h and include/uapi/linux/mman.h.
_MAP_FIXED, _MAP_HUGETLB = 0x10, 0x40000
_MADV_HUGEPAGE = 14
_MREMAP_MAYMOVE_FIXED = 3
_READ_EXECUTE = mmap.PROT_READ | mmap.PROT_EXEC
_EXECUTABLE = (mmap.PROT_EXEC, _READ_EXECUTE, _READ_EXECUTE | mmap.PROT_WRITE)
_NEARBY = 2048
"""Bytes of code: the same function, or its helpers."""


def replaces_code(calls: list[MemoryCall]) -> bool:
    for call, nearby in _replacements(calls):
        executable, huge = any(map(_makes_executable, nearby)), any(map(_wants_huge_pages, nearby))
        if call.name == "mremap":
            # V8 maps a file as code right beside its mremap of data.
            found = huge or any(
                _makes_executable(each) and not _maps_a_file(each) for each in nearby
            )
        else:
            # Some take each segment's protection from its header.
            any_segment = _wants_huge_pages(call) and _protection(call) is None
            found = any_segment or (executable and (huge or not _maps_a_file(call)))
        if found:
            return True
    return False


def maps_files_as_code(calls: list[MemoryCall]) -> bool:
    """As a mover does whose copy is in a memfd, but also every loader, and libffi."""
    return any(
        _maps_a_file(call) and any(map(_makes_executable, nearby))
        for call, nearby in _replacements(calls)
    )


def may_make_code(calls: list[MemoryCall], static: bool) -> bool:
    """A static C library has calls of its own, but none with a constant for read and execute."""
    wanted = (_READ_EXECUTE,) if static else _EXECUTABLE
    return any(_protection(call) in wanted for call in calls)


def _replacements(calls: list[MemoryCall]) -> Iterator[tuple[MemoryCall, list[MemoryCall]]]:
    addresses = [call.address for call in calls]
    for call in filter(_replaces, calls):
        first, end = (bisect_left(addresses, call.address + way) for way in (-_NEARBY, _NEARBY))
        yield call, calls[first:end]


def _replaces(call: MemoryCall) -> bool:
    if call.name == "mremap":
        return _flags(call) & _MREMAP_MAYMOVE_FIXED == _MREMAP_MAYMOVE_FIXED
    return call.name == "mmap" and bool(_flags(call) & _MAP_FIXED) and _protection(call) != 0


def _maps_a_file(call: MemoryCall) -> bool:
    return call.name == "mmap" and not _flags(call) & mmap.MAP_ANON


def _makes_executable(call: MemoryCall) -> bool:
    return _protection(call) in _EXECUTABLE


def _wants_huge_pages(call: MemoryCall) -> bool:
    if call.name == "madvise":
        return call.arguments[2] == _MADV_HUGEPAGE
    return call.name == "mmap" and bool(_flags(call) & _MAP_HUGETLB)


def _protection(call: MemoryCall) -> int | None:
    return call.arguments[2] if call.name in ("mmap", "mprotect") else None


def _flags(call: MemoryCall) -> int:
    return call.arguments[3] or 0
