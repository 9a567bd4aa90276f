"""Files, lines and inlined functions from DWARF, through symbolic's SymCache."""

import mmap
from typing import Any, NamedTuple

from symbolic._lowlevel import ffi
from symbolic.debuginfo import Archive
from symbolic.exceptions import SymbolicError

from ebpfprof.arrays import U64
from ebpfprof.binary.elf import BadBinary, ElfFile


class Place(NamedTuple):
    symbol: str
    file: str | None
    line: int | None


class Lines:
    def __init__(self, elf: ElfFile) -> None:
        with mmap.mmap(elf.fd, 0, prot=mmap.PROT_READ) as image, ffi.from_buffer(image) as data:
            try:
                self._cache: Any = next(Archive.from_bytes(data).iter_objects()).make_symcache()
            except (SymbolicError, StopIteration) as error:
                raise BadBinary("its debug info is corrupt") from error
        self._base = elf.segments[0].address if elf.segments else 0
        self.nbytes = elf.size

    def places(self, addresses: U64) -> list[list[Place]]:
        return [
            [
                Place(found.symbol, found.full_path, found.line or None)
                for found in reversed(self._cache.lookup(address - self._base))
                if found.full_path
            ]
            if 0 <= address - self._base < 2**32
            else []
            for address in addresses.tolist()
        ]
