"""The layout of one untrusted ELF file: its segments, sections, notes and identity.

pyelftools parses the records, and types and tags go by its names, such as "PT_LOAD". Its `ELFFile`
is not used: that reads as much as a forged header asks for, and imports a whole DWARF parser.

Everything is read with `pread`. The descriptor's offset is shared with other processes, and a
mapping of a file that shrinks would end in SIGBUS.
"""

import io
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import takewhile
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import zstandard
from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError
from elftools.elf.constants import P_FLAGS, SH_FLAGS, SHN_INDICES
from elftools.elf.notes import iter_notes
from elftools.elf.structs import ELFStructs

from ebpfprof.arch import ABI
from ebpfprof.common.files import Segment

T = TypeVar("T")

MAX_READ = 1 << 30
"""The most that one section may hold, compressed or not."""
MAX_ADDRESS = 1 << 62
"""No process has a segment beyond this, and below it sums of addresses fit in 64 bits."""
MAX_SECTIONS = 1 << 17
MAX_TAGS = 1 << 14
"""pyelftools parses some 50 headers or tags in a millisecond."""
MAX_NAME = 256
MAX_SMALL_TABLE = 1 << 20
"""For notes and the like, which are a few hundred bytes in practice."""

_STRUCTS: Any = ELFStructs(little_endian=True, elfclass=64)
_STRUCTS.create_basic_structs()
_STRUCTS.create_advanced_structs()
_MAX_REMEMBERED = 1 << 13
_MAX_CODE_SEGMENTS, _MAX_CODE_SECTIONS = 16, 64
_CHUNK, _OVERLAP = 1 << 20, 512


class BadBinary(Exception):
    """The file cannot be used. The message is the plain cause, such as "the file is truncated"."""


class SectionHeader(NamedTuple):
    name: str
    type: str
    flags: int
    address: int
    offset: int
    size: int
    link: int

    @property
    def executable(self) -> bool:
        return bool(self.flags & SH_FLAGS.SHF_EXECINSTR)

    @property
    def compressed(self) -> bool:
        return bool(self.flags & SH_FLAGS.SHF_COMPRESSED) or self.name.startswith(".zdebug")


class Section(NamedTuple):
    address: int
    data: bytes


class Note(NamedTuple):
    owner: str
    type: str
    data: bytes


class ElfFile:
    """A 64-bit ELF file behind a descriptor that the caller owns. Any call may raise BadBinary."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.size = os.fstat(fd).st_size
        header = _file_header(self.read_at(0, min(self.size, _STRUCTS.Elf_Ehdr.sizeof())))
        self.entry: int = header.e_entry
        programs = self._table(_STRUCTS.Elf_Phdr, header.e_phoff, header.e_phnum)
        self._programs = [
            (p.p_type, Segment(p.p_offset, p.p_vaddr, p.p_filesz, bool(p.p_flags & P_FLAGS.PF_X)))
            for p in programs
        ]
        self.segments = [segment for kind, segment in self._programs if kind == "PT_LOAD"]
        ends = (p.p_vaddr + p.p_memsz for p in programs if p.p_type == "PT_LOAD")
        self.end: int = min(max(ends, default=0), MAX_ADDRESS)
        """Of its last segment in memory."""
        if any(segment.address + segment.size > MAX_ADDRESS for segment in self.segments):
            raise BadBinary("its program headers are corrupt")
        try:
            self.sections = self._section_headers(header) if header.e_shoff else []
        except BadBinary:
            # The loader ignores section headers, so a program runs with them cut off or forged.
            self.sections = []
            if not self.segments or any(s.offset + s.size > self.size for s in self.segments):
                raise
        self._by_name = {header.name: header for header in reversed(self.sections)}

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

    def code_segments(self) -> list[Segment]:
        """The executable segments in order: one or two, unless the headers are forged."""
        code = [s for s in self.segments if s.executable and s.size]
        return sorted(code, key=lambda segment: segment.address)[:_MAX_CODE_SEGMENTS]

    def code_ranges(self) -> list[tuple[str, int, int]]:
        """The name, start and end of each section of code in order, or else of each segment.

        An executable segment may also hold constants, by the gigabyte in a library for a GPU.
        """
        segments = [("", s.address, s.address + s.size) for s in self.code_segments()]
        code = [(s.name, s.address, s.address + s.size) for s in self.sections if s.executable]
        code = [s for s in code if any(low <= s[1] and s[2] <= high for _, low, high in segments)]
        return sorted(code, key=lambda s: s[1]) if 0 < len(code) <= _MAX_CODE_SECTIONS else segments

    def code_chunks(self) -> Iterator[tuple[int, bytes]]:
        """Addresses and bytes. They overlap by more than any pattern that is searched for."""
        for _, start, end in self.code_ranges():
            for address in range(start, end, _CHUNK):
                yield address, self.read(address, min(_CHUNK + _OVERLAP, end - address))

    def program_header(self, kind: str) -> Segment | None:
        return next((segment for other, segment in self._programs if other == kind), None)

    def section_header(self, name: str) -> SectionHeader | None:
        """The header of a section that has contents in this file."""
        header = self._by_name.get(name)
        if header is None and name.startswith(".debug_"):
            header = self._by_name.get(".z" + name[1:])
        return header if header and header.type != "SHT_NOBITS" else None

    def section(self, name: str, limit: int = MAX_READ) -> Section | None:
        header = self.section_header(name)
        return Section(header.address, self.contents(header, limit)) if header else None

    def contents(self, header: SectionHeader, limit: int = MAX_READ) -> bytes:
        """A section's bytes, decompressed."""
        if header.type == "SHT_NOBITS":
            return b""
        if limit < header.size <= self.size:
            raise BadBinary("a section is too large")
        data = self.read_at(header.offset, header.size)
        if header.flags & SH_FLAGS.SHF_COMPRESSED:
            if len(data) < (skip := _STRUCTS.Elf_Chdr.sizeof()):
                raise BadBinary("a compressed section is corrupt")
            prefix = _STRUCTS.Elf_Chdr.parse(data[:skip])
            return _decompress(prefix.ch_type, memoryview(data)[skip:], prefix.ch_size, limit)
        if header.name.startswith(".zdebug") and data.startswith(b"ZLIB"):
            size = int.from_bytes(data[4:12], "big")
            return _decompress("ELFCOMPRESS_ZLIB", memoryview(data)[12:], size, limit)
        return data

    @cached_property
    def notes(self) -> list[Note]:
        # Sections come first: the program headers of a debug-only file may point at nothing.
        places = [(s.offset, s.size) for s in self.sections if s.type == "SHT_NOTE"]
        places = places or [(s.offset, s.size) for kind, s in self._programs if kind == "PT_NOTE"]
        notes, budget = list[Note](), MAX_SMALL_TABLE
        for offset, size in places:
            if size <= budget and offset + size <= self.size:
                budget -= size
                notes += _notes(self.read_at(offset, size))
        return notes

    @cached_property
    def build_id(self) -> str:
        """The GNU build id in hex, or "" without one."""
        wanted = ("GNU", "NT_GNU_BUILD_ID")
        return next((n.data[:64].hex() for n in self.notes if (n.owner, n.type) == wanted), "")

    @cached_property
    def debug_link(self) -> tuple[str, int] | None:
        """The debug file's name, which never has a folder in it, and its CRC-32."""
        header = self.section_header(".gnu_debuglink")
        if header and header.size <= MAX_NAME + 8:
            with suppress(ConstructError):
                link = _STRUCTS.Gnu_debuglink.parse(self.read_at(header.offset, header.size))
                if b"/" not in link.filename and link.filename not in (b"", b".", b".."):
                    return os.fsdecode(link.filename), link.checksum
        return None

    @cached_property
    def dynamic(self) -> dict[str, int]:
        """The value of each tag of the dynamic table; of a repeated tag, the first."""
        return dict(reversed(self.dynamic_entries()))

    def dynamic_entries(self) -> list[tuple[str, int]]:
        segment = self.program_header("PT_DYNAMIC") or Segment(0, 0, 0, False)
        count = min(segment.size // _STRUCTS.Elf_Dyn.sizeof(), MAX_TAGS)
        tags = self._table(_STRUCTS.Elf_Dyn, segment.offset, count)
        return [(t.d_tag, t.d_val) for t in takewhile(lambda t: t.d_tag != "DT_NULL", tags)]

    def dynamic_table(self, address_tag: str, size_tag: str, limit: int = MAX_READ) -> bytes:
        """The bytes that a pair of dynamic tags describes; none if the file lacks them."""
        size = min(self.dynamic.get(size_tag, 0), limit)
        return self.read(self.dynamic.get(address_tag, 0), size)

    def _table(self, layout: Any, offset: int, count: int) -> list[Any]:
        data = self.read_at(offset, count * layout.sizeof())
        parse = _parse_table if len(data) < _MAX_REMEMBERED else _parse_table.__wrapped__
        return parse(layout, data)

    def _section_headers(self, header: Any) -> list[SectionHeader]:
        # Numbers too large for the file header are kept in the first section header.
        (first,) = self._table(_STRUCTS.Elf_Shdr, header.e_shoff, 1)
        count = header.e_shnum or first.sh_size
        index = first.sh_link if header.e_shstrndx == SHN_INDICES.SHN_XINDEX else header.e_shstrndx
        if not index < count <= MAX_SECTIONS:
            raise BadBinary("its section headers are corrupt")
        rows = self._table(_STRUCTS.Elf_Shdr, header.e_shoff, count)
        names = self.read_at(rows[index].sh_offset, min(rows[index].sh_size, 16 * MAX_SMALL_TABLE))
        return [
            SectionHeader(
                string_at(names, s.sh_name, MAX_NAME),
                *(s.sh_type, s.sh_flags, s.sh_addr, s.sh_offset, s.sh_size, s.sh_link),
            )
            for s in rows
        ]


def unless_corrupt(read: Callable[..., T], *arguments: object) -> T | None:
    """None in place of BadBinary: one damaged part of a file must not cost what the others give."""
    try:
        return read(*arguments)
    except BadBinary:
        return None


def string_at(table: bytes, start: int, limit: int) -> str:
    end = table.find(b"\0", start, start + limit)
    return table[start : end if end >= 0 else start + limit].decode(errors="replace")


@lru_cache(maxsize=128)
def _parse_table(layout: Any, data: bytes) -> list[Any]:
    """Remembered, because several jobs in a row open the same file."""
    stream, rows = io.BytesIO(data), []
    while stream.tell() < len(data):
        rows.append(layout.parse_stream(stream))
    return rows


def _file_header(start: bytes) -> Any:
    if not start.startswith(b"\x7fELF"):
        raise BadBinary("it is not an ELF file")
    if len(start) < _STRUCTS.Elf_Ehdr.sizeof():
        raise BadBinary("the file is truncated")
    try:
        (header,) = _parse_table(_STRUCTS.Elf_Ehdr, start)
    except ConstructError:
        raise BadBinary("its ELF header is corrupt") from None
    form = header.e_ident.EI_CLASS, header.e_ident.EI_DATA, header.e_machine
    if form[0] == "ELFCLASS32":
        raise BadBinary("it is a 32-bit binary")
    if form != ("ELFCLASS64", "ELFDATA2LSB", ABI.elf_machine):
        raise BadBinary("it was built for another processor")
    return header


def _notes(data: bytes) -> Iterator[Note]:
    """Those before the first that is corrupt."""
    file: Any = SimpleNamespace(structs=_STRUCTS, stream=io.BytesIO(data), elfclass=64)
    with suppress(ELFError, ConstructError):
        for note in iter_notes(file, 0, len(data)):
            if len(note.n_descdata) == note.n_descsz > 0:
                yield Note(note.n_name, note.n_type, note.n_descdata)


def _decompress(method: str | int, data: memoryview, size: int, limit: int) -> bytes:
    if size > limit:
        raise BadBinary("a section is too large")
    with suppress(zlib.error, zstandard.ZstdError):
        if method == "ELFCOMPRESS_ZLIB":
            result = zlib.decompressobj().decompress(data, size + 1)
        elif method in ("ELFCOMPRESS_ZSTD", 2):  # pyelftools 0.33 has no name for it.
            result = b"".join(_zstd_pieces(data, size + 1))
        else:
            raise BadBinary("a section is compressed by an unknown method")
        if len(result) == size:
            return result
    raise BadBinary("a compressed section is corrupt")


def _zstd_pieces(data: memoryview, limit: int) -> Iterator[bytes]:
    """In pieces, so that a forged size allocates nothing. Linkers write several frames."""
    reader = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True)
    while limit > 0 and (piece := reader.read(min(limit, 1 << 22))):
        limit -= len(piece)
        yield piece
