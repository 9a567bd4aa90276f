"""The records in an ELF file's tables: dynamic tags, symbols, relocations and strings."""

import numpy as np

from ebpfprof.common.arrays import Rows
from ebpfprof.worker.elf.file import MAX_READ, ElfFile

DT_NEEDED, DT_PLTRELSZ, DT_HASH, DT_STRTAB, DT_SYMTAB, DT_RELA, DT_RELASZ = 1, 2, 4, 5, 6, 7, 8
DT_STRSZ, DT_SONAME, DT_RPATH, DT_JMPREL, DT_RUNPATH = 10, 14, 15, 23, 29
DT_GNU_HASH, DT_VERSYM = 0x6FFFFEF5, 0x6FFFFFF0
MAX_DYNAMIC_STRINGS = 64 << 20
SHN_ABS = 0xFFF1
R_X86_64_RELATIVE = 8
PLT_SECTIONS = (".plt", ".plt.sec", ".plt.got", ".iplt")

SYMBOL = np.dtype(
    [
        *(("name", "<u4"), ("info", "u1"), ("other", "u1")),
        *(("section", "<u2"), ("address", "<u8"), ("size", "<u8")),
    ]
)
RELOCATION = np.dtype([("slot", "<u8"), ("type", "<u4"), ("symbol", "<u4"), ("addend", "<u8")])


def records(data: bytes, layout: np.dtype[np.void]) -> Rows:
    """Without a last one that is cut short."""
    return np.frombuffer(data, layout, len(data) // layout.itemsize)


def own_relocations(elf: ElfFile, kind: int, limit: int = MAX_READ) -> Rows:
    """The loader's relocations of one type that name no symbol, and so are about the file."""
    size = min(elf.dynamic.get(DT_RELASZ, 0), limit)
    rows = records(elf.read(elf.dynamic.get(DT_RELA, 0), size), RELOCATION)
    own: Rows = rows[(rows["type"] == kind) & (rows["symbol"] == 0)]
    return own


def dynamic_strings(elf: ElfFile) -> bytes:
    """The names of the symbols that the file exports and imports."""
    size = min(elf.dynamic.get(DT_STRSZ, 0), MAX_DYNAMIC_STRINGS)
    return elf.read(elf.dynamic.get(DT_STRTAB, 0), size)


def string_at(table: bytes, start: int, limit: int) -> str:
    end = table.find(b"\0", start, start + limit)
    return table[start : end if end >= 0 else start + limit].decode(errors="replace")
