"""The critical sections of restartable sequences, which allocators with per-CPU caches use.

No probe may go there. The kernel would single-step the instruction at another address, and so
no longer restart the section when the thread loses its CPU.
"""

import functools

import numpy as np

from ebpfprof.arch import ABI
from ebpfprof.common.arrays import Rows
from ebpfprof.worker.elf.file import MAX_SMALL_TABLE, ElfFile
from ebpfprof.worker.elf.records import own_relocations, records

# struct rseq_cs in include/uapi/linux/rseq.h.
_DESCRIPTOR = np.dtype([("flags", "<u8"), ("start", "<u8"), ("length", "<u8"), ("abort", "<u8")])
_START_OFFSET = 8


def is_critical(elf: ElfFile, address: int) -> bool:
    sections = _critical_sections(elf)
    if not len(sections):
        return False
    return bool((np.uint64(address) - sections["start"] < sections["length"]).any())


@functools.lru_cache(maxsize=2)
def _critical_sections(elf: ElfFile) -> Rows:
    if (table := elf.section("__rseq_cs", MAX_SMALL_TABLE)) is None:
        return np.zeros(0, _DESCRIPTOR)
    sections = records(table.data, _DESCRIPTOR).copy()
    # lld leaves zeros where the loader is going to put an address.
    relocations = own_relocations(elf, ABI.relative_relocation)
    index, within = np.divmod(relocations["slot"] - np.uint64(table.address), _DESCRIPTOR.itemsize)
    starts = (index < len(sections)) & (within == _START_OFFSET)
    sections["start"][index[starts]] = relocations["addend"][starts]
    return sections
