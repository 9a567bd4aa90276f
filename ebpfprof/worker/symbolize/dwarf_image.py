"""Shows symbolic an ELF file that holds just the DWARF sections of our choice."""

import ctypes
import mmap
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from elftools.elf.enums import ENUM_E_MACHINE

from ebpfprof.arch import ABI
from ebpfprof.worker.elf.file import BadBinary, ElfFile, SectionHeader

# All that functions and lines need. Location lists and macros are often half of the debug info.
_SECTIONS = (
    *("info", "abbrev", "line", "line_str", "str"),
    *("str_offsets", "addr", "ranges", "rnglists"),
)
# Elf64_Ehdr, Elf64_Phdr and Elf64_Shdr, for writing.
FILE_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
PROGRAM_HEADER, SECTION_HEADER = struct.Struct("<IIQQQQQQ"), struct.Struct("<IIQQQQIIQQ")
_ET_DYN, _PT_LOAD, _SHT_PROGBITS, _SHT_STRTAB = 3, 1, 1, 3
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000

_mmap = ctypes.CDLL(None).mmap
_mmap.restype = ctypes.c_void_p
_mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)


class OnDisk:
    """An uncompressed section. It is sliced like bytes, and only the slices are read."""

    def __init__(self, elf: ElfFile, header: SectionHeader) -> None:
        self._elf, self.offset, self._size = elf, header.offset, header.size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> bytes:
        start, end, _ = part.indices(self._size)
        return self._elf.read_at(self.offset + start, max(0, end - start))


Contents = bytes | OnDisk


def dwarf_sections(elf: ElfFile) -> dict[str, Contents]:
    """By their names without `.debug_`."""
    headers = {name: elf.section_header(f".debug_{name}") for name in _SECTIONS}
    return {name: contents_of(elf, header) for name, header in headers.items() if header}


def contents_of(elf: ElfFile, header: SectionHeader) -> Contents:
    if header.offset + header.size > elf.size:
        raise BadBinary("the file is truncated")
    return elf.contents(header) if header.compressed else OnDisk(elf, header)


def bytes_in_memory(sections: Mapping[str, Contents]) -> int:
    return sum(len(section) for section in sections.values() if isinstance(section, bytes))


def unit_end(info: Contents, start: int) -> int:
    """A length of zero is damage, and is taken to reach to the end of the section."""
    head = info[start : start + 12]
    if head.startswith(b"\xff\xff\xff\xff"):
        return start + 12 + int.from_bytes(head[4:], "little")
    length = int.from_bytes(head[:4], "little")
    return start + 4 + length if length else max(start, len(info))


def all_units(info: Contents) -> Iterator[tuple[int, int]]:
    """The start and end of each."""
    start = 0
    while start < len(info):
        yield start, (start := unit_end(info, start))


@contextmanager
def image(elf: ElfFile, sections: Mapping[str, Contents], base: int) -> Iterator[mmap.mmap]:
    """New headers and the sections that are in memory, followed by a mapping of the real file."""
    names = b"\0.shstrtab\0" + b"".join(f".debug_{name}\0".encode() for name in sections)
    count = len(sections) + 2
    table = FILE_HEADER.size + PROGRAM_HEADER.size
    names_offset = table + count * SECTION_HEADER.size
    own_size = names_offset + len(names) + bytes_in_memory(sections)
    file_offset = -(-own_size // mmap.PAGESIZE) * mmap.PAGESIZE
    # Shared, or the room for the file would count against the worker's memory limit.
    with mmap.mmap(-1, file_offset + elf.size, mmap.MAP_SHARED | _MAP_NORESERVE) as memory:
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + file_offset
        flags = mmap.MAP_PRIVATE | _MAP_FIXED
        if _mmap(start, elf.size, mmap.PROT_READ, flags, elf.fd, 0) != start:
            raise BadBinary("the file cannot be mapped")
        rows = [(0, 0, 0, 0), (1, _SHT_STRTAB, names_offset, len(names))]
        memory.seek(names_offset)
        memory.write(names)
        for name, section in sections.items():
            if isinstance(section, OnDisk):
                offset = file_offset + section.offset
            else:
                offset = memory.tell()
                memory.write(section)
            title = names.index(f".debug_{name}\0".encode())
            rows.append((title, _SHT_PROGBITS, offset, len(section)))
        memory.seek(0)
        memory.write(_file_header(table, count))
        memory.write(PROGRAM_HEADER.pack(_PT_LOAD, 0, 0, base, base, 0, 0, 1))
        for title, kind, offset, size in rows:
            memory.write(SECTION_HEADER.pack(title, kind, 0, 0, offset, size, 0, 0, 1, 0))
        yield memory


def _file_header(section_table: int, section_count: int) -> bytes:
    return FILE_HEADER.pack(
        *(b"\x7fELF\x02\x01\x01", _ET_DYN, ENUM_E_MACHINE[ABI.elf_machine], 1, 0),
        *(FILE_HEADER.size, section_table, 0, FILE_HEADER.size),
        *(PROGRAM_HEADER.size, 1, SECTION_HEADER.size, section_count, 1),
    )
