"""The layout of one untrusted ELF file: its segments, sections, notes and identity.

Everything is read with `pread`. The descriptor's offset is shared with other processes, and a
mapping of a file that shrinks would end in SIGBUS.
"""

import os
import struct
from collections.abc import Iterator
from functools import cached_property
from itertools import takewhile
from operator import itemgetter
from typing import NamedTuple, Self

from ebpfprof.arch.x86_64 import disassembly as x86_64
from ebpfprof.worker.elf.compression import DECOMPRESSORS, ELFCOMPRESS_ZLIB

MAX_READ = 1 << 30
"""The most that one section may hold, compressed or not."""
MAX_ADDRESS = 1 << 62
"""No process has a segment beyond this, and below it sums of addresses fit in 64 bits."""
MAX_HEADERS = 1 << 18
MAX_NAME = 256
MAX_SMALL_TABLE = 1 << 20
"""For notes and the dynamic table, which are a few hundred bytes in practice."""

PT_LOAD, PT_DYNAMIC, PT_INTERP, PT_NOTE = 1, 2, 3, 4
PT_GNU_EH_FRAME, PT_GNU_RELRO = 0x6474E550, 0x6474E552
PF_X = 1
SHT_SYMTAB, SHT_NOTE, SHT_NOBITS, SHT_DYNSYM = 2, 7, 8, 11
SHF_EXECINSTR, SHF_COMPRESSED = 0x4, 0x800
SHN_XINDEX = 0xFFFF
NT_GNU_BUILD_ID = 3

FILE_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
PROGRAM_HEADER = struct.Struct("<IIQQQQQQ")
SECTION_HEADER = struct.Struct("<IIQQQQIIQQ")
_COMPRESSION_HEADER = struct.Struct("<IIQQ")


class BadBinary(Exception):
    """The file cannot be used. The message is the plain cause, such as "the file is truncated"."""


class Segment(NamedTuple):
    offset: int
    address: int
    size: int
    """Bytes in the file; the segment may be longer in memory."""
    executable: bool


class SectionHeader(NamedTuple):
    name: str
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    alignment: int


class Section(NamedTuple):
    address: int
    data: bytes


class Note(NamedTuple):
    owner: bytes
    type: int
    data: bytes


class ElfFile:
    """A 64-bit ELF file behind a descriptor that the caller owns. Any call may raise BadBinary."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.size = os.fstat(fd).st_size
        _check_identity(self.read_at(0, min(self.size, FILE_HEADER.size)))
        header = FILE_HEADER.unpack(self.read_at(0, FILE_HEADER.size))
        _, _, machine, _, entry, programs, sections, _, _, _, program_count, _, count, names = (
            header
        )
        if machine != x86_64.ELF_MACHINE:
            raise BadBinary("it was built for another processor")
        self.entry: int = entry
        table = self.read_at(programs, program_count * PROGRAM_HEADER.size)
        self._programs = [
            (kind, Segment(offset, address, size, bool(flags & PF_X)), alignment)
            for kind, flags, offset, address, _, size, _, alignment in PROGRAM_HEADER.iter_unpack(
                table
            )
        ]
        self.segments = [segment for kind, segment, _ in self._programs if kind == PT_LOAD]
        if any(segment.address + segment.size > MAX_ADDRESS for segment in self.segments):
            raise BadBinary("its program headers are corrupt")
        try:
            self.sections = self._section_headers(sections, count, names)
        except BadBinary:
            # The loader ignores section headers, so a program runs with them cut off or forged.
            self.sections = []
            if not self.segments or any(s.offset + s.size > self.size for s in self.segments):
                raise
        self._by_name = {header.name: header for header in reversed(self.sections)}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Leave the descriptor open: it is the caller's."""

    def read_at(self, offset: int, size: int) -> bytes:
        """Exactly `size` bytes at a file offset."""
        if offset + size > self.size:
            raise BadBinary("the file is truncated")
        if size > MAX_READ:
            raise BadBinary("a section is too large")
        try:
            data = os.pread(self.fd, size, offset)
        except OSError as error:
            raise BadBinary(f"the file cannot be read: {error.strerror}") from error
        if len(data) < size:
            raise BadBinary("the file is truncated")
        return data

    def read(self, address: int, size: int) -> bytes:
        """Up to `size` bytes at an ELF address: fewer at the end of a segment, none outside."""
        for segment in self.segments:
            skip = address - segment.address
            if 0 <= skip < segment.size:
                return self.read_at(segment.offset + skip, min(size, segment.size - skip))
        return b""

    def program_header(self, kind: int) -> Segment | None:
        return next((segment for other, segment, _ in self._programs if other == kind), None)

    def section_header(self, name: str) -> SectionHeader | None:
        """The header of a section that has contents in this file."""
        header = self._by_name.get(name)
        if header is None and name.startswith(".debug_"):
            header = self._by_name.get(".z" + name[1:])
        return header if header and header.type != SHT_NOBITS else None

    def section(self, name: str, limit: int = MAX_READ) -> Section | None:
        header = self.section_header(name)
        return Section(header.address, self.contents(header, limit)) if header else None

    def contents(self, header: SectionHeader, limit: int = MAX_READ) -> bytes:
        """A section's bytes, decompressed."""
        if header.type == SHT_NOBITS:
            return b""
        if limit < header.size <= self.size:
            raise BadBinary("a section is too large")
        data = self.read_at(header.offset, header.size)
        if header.flags & SHF_COMPRESSED:
            if len(data) < _COMPRESSION_HEADER.size:
                raise BadBinary("a compressed section is corrupt")
            method, _, size, _ = _COMPRESSION_HEADER.unpack_from(data)
            return _decompress(method, memoryview(data)[_COMPRESSION_HEADER.size :], size, limit)
        if header.name.startswith(".zdebug") and data.startswith(b"ZLIB"):
            size = int.from_bytes(data[4:12], "big")
            return _decompress(ELFCOMPRESS_ZLIB, memoryview(data)[12:], size, limit)
        return data

    def notes(self) -> Iterator[Note]:
        # Sections come first: the program headers of a debug-only file may point at nothing.
        places = [(s.offset, s.size, s.alignment) for s in self.sections if s.type == SHT_NOTE]
        places = places or [
            (s.offset, s.size, alignment)
            for kind, s, alignment in self._programs
            if kind == PT_NOTE
        ]
        budget = MAX_SMALL_TABLE
        for offset, size, alignment in places:
            if size <= budget and offset + size <= self.size:
                budget -= size
                yield from _notes(self.read_at(offset, size), 8 if alignment == 8 else 4)

    @cached_property
    def build_id(self) -> str:
        """The GNU build id in hex, or "" without one."""
        wanted = (b"GNU", NT_GNU_BUILD_ID)
        return next((n.data[:64].hex() for n in self.notes() if (n.owner, n.type) == wanted), "")

    @cached_property
    def debug_link(self) -> tuple[str, int] | None:
        """The debug file's name, which never has a folder in it, and its CRC-32."""
        header = self.section_header(".gnu_debuglink")
        if header is None or header.size > MAX_NAME + 8:
            return None
        data = self.read_at(header.offset, header.size)
        name = data.partition(b"\0")[0]
        crc = data[(len(name) + 4) & ~3 :][:4]
        if len(crc) < 4 or b"/" in name or name in (b"", b".", b".."):
            return None
        return os.fsdecode(name), int.from_bytes(crc, "little")

    @cached_property
    def dynamic(self) -> dict[int, int]:
        """The value of each tag of the dynamic table; of a repeated tag, the first."""
        return dict(reversed(self.dynamic_entries()))

    def dynamic_entries(self) -> list[tuple[int, int]]:
        segment = self.program_header(PT_DYNAMIC) or Segment(0, 0, 0, False)
        data = self.read_at(segment.offset, min(segment.size, MAX_SMALL_TABLE) & ~15)
        return list(takewhile(itemgetter(0), struct.iter_unpack("<qQ", data)))

    def _section_headers(self, offset: int, count: int, names_index: int) -> list[SectionHeader]:
        if offset == 0:
            return []
        first = SECTION_HEADER.unpack(self.read_at(offset, SECTION_HEADER.size))
        # Numbers too large for the file header are kept in the first section header.
        count = count or first[5]
        names_index = first[6] if names_index == SHN_XINDEX else names_index
        if not names_index < count <= MAX_HEADERS:
            raise BadBinary("its section headers are corrupt")
        rows = list(SECTION_HEADER.iter_unpack(self.read_at(offset, count * SECTION_HEADER.size)))
        names = self.read_at(rows[names_index][4], min(rows[names_index][5], 16 * MAX_SMALL_TABLE))
        return [
            SectionHeader(
                names[name : name + MAX_NAME].partition(b"\0")[0].decode(errors="replace"),
                *(kind, flags, address, start, size, link, alignment),
            )
            for name, kind, flags, address, start, size, link, _, alignment, _ in rows
        ]


def _check_identity(start: bytes) -> None:
    if not start.startswith(b"\x7fELF"):
        raise BadBinary("it is not an ELF file")
    if start[4:5] == b"\x01":
        raise BadBinary("it is a 32-bit binary")
    if start[5:6] == b"\x02":
        raise BadBinary("it was built for another processor")
    if len(start) >= 6 and start[4:6] != b"\x02\x01":
        raise BadBinary("its ELF header is corrupt")


def _notes(data: bytes, alignment: int) -> Iterator[Note]:
    at = 0
    while at + 12 <= len(data):
        owner_size, size, kind = struct.unpack_from("<III", data, at)
        start = (at + 12 + owner_size + alignment - 1) & -alignment
        if start + size > len(data):
            return
        owner = data[at + 12 : at + 12 + owner_size].rstrip(b"\0")
        yield Note(owner, kind, data[start : start + size])
        at = (start + size + alignment - 1) & -alignment


def _decompress(method: int, data: memoryview, size: int, limit: int) -> bytes:
    if size > limit:
        raise BadBinary("a section is too large")
    if method not in DECOMPRESSORS:
        raise BadBinary("a section is compressed by an unknown method")
    result = DECOMPRESSORS[method](data, size + 1)
    if result is None or len(result) != size:
        raise BadBinary("a compressed section is corrupt")
    return result
