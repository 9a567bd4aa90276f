"""Where functions begin and end according to their FDEs, which stripping leaves in place."""

from functools import cached_property

import numpy as np

from ebpfprof.common.arrays import U64, Bools
from ebpfprof.worker.elf.file import ElfFile, unless_corrupt
from ebpfprof.worker.unwind.entries import function_ranges


class Extents:
    def __init__(self, binary: ElfFile | None, files: list[ElfFile]) -> None:
        self._binary, self._files = binary, files
        self.nbytes = 0

    def starts(self, addresses: U64) -> tuple[U64, Bools]:
        """The first address of the FDE around each address, or else itself, and which it is."""
        starts, ends = self._ranges
        nearest = np.searchsorted(starts, addresses, side="right") - 1
        inside = addresses < ends[nearest]
        return np.where(inside, starts[nearest], addresses), inside

    def around(self, address: int) -> tuple[int, int] | None:
        """The start and end of the FDE that covers an address."""
        starts, ends = self._ranges
        nearest = starts.searchsorted(np.uint64(address), "right") - 1
        return (int(starts[nearest]), int(ends[nearest])) if address < ends[nearest] else None

    def unbroken(self, start: int, address: int) -> bool:
        """The code from `start` to `address` lies in one section and touches no FDE."""
        starts, ends = self._ranges
        if start < ends[np.searchsorted(starts, np.uint64(address), side="right") - 1]:
            return False
        return any(
            0 < section.address <= start <= address < section.address + section.size
            for file in self._files
            for section in file.sections
        )

    @cached_property
    def _ranges(self) -> tuple[U64, U64]:
        """An empty range at 0 comes first, so that every address has one below it."""
        binary = self._binary
        empty = np.zeros(1, np.uint64)
        starts, ends = (binary and unless_corrupt(function_ranges, binary)) or (empty, empty)
        self.nbytes = 2 * starts.nbytes
        return np.concatenate((empty, starts)), np.concatenate((empty, ends))
