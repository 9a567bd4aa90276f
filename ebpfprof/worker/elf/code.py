"""Where a file's machine code is."""

from collections.abc import Iterator

from ebpfprof.common.files import Segment
from ebpfprof.worker.elf.file import ElfFile

_MAX_SECTIONS = 64
_CHUNK = 1 << 20
_OVERLAP = 512


def code_segments(segments: list[Segment]) -> list[Segment]:
    """The executable segments in order: one or two, unless the headers are forged."""
    code = [s for s in segments if s.executable and s.size]
    return sorted(code, key=lambda segment: segment.address)[:16]


def code_ranges(elf: ElfFile) -> list[tuple[str, int, int]]:
    """The name, start and end of each section of code in order, or else of each segment.

    An executable segment may also hold constants, by the gigabyte in a library for a GPU.
    """
    segments = [("", s.address, s.address + s.size) for s in code_segments(elf.segments)]
    sections = [
        (s.name, s.address, s.address + s.size)
        for s in elf.sections
        if s.executable
        and any(low <= s.address and s.address + s.size <= high for _, low, high in segments)
    ]
    return sorted(sections, key=lambda s: s[1]) if 0 < len(sections) <= _MAX_SECTIONS else segments


def code_chunks(elf: ElfFile) -> Iterator[tuple[int, bytes]]:
    """Addresses and bytes. They overlap by more than any pattern that is searched for."""
    for _, start, end in code_ranges(elf):
        for address in range(start, end, _CHUNK):
            yield address, elf.read(address, min(_CHUNK + _OVERLAP, end - address))
