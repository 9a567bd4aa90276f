"""An ELF file's bulk tables, as numpy arrays: symbols and relocations."""

import numpy as np
from elftools.elf.constants import SHN_INDICES

from ebpfprof.common.arrays import Rows
from ebpfprof.worker.elf.file import MAX_READ, ElfFile

MAX_DYNAMIC_STRINGS = 64 << 20
SHN_ABS = SHN_INDICES.SHN_ABS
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
    rows = records(elf.dynamic_table("DT_RELA", "DT_RELASZ", limit), RELOCATION)
    own: Rows = rows[(rows["type"] == kind) & (rows["symbol"] == 0)]
    return own


def dynamic_strings(elf: ElfFile) -> bytes:
    """The names of the symbols that the file exports and imports."""
    return elf.dynamic_table("DT_STRTAB", "DT_STRSZ", MAX_DYNAMIC_STRINGS)
