"""What the loader will map for a program."""

import os
import struct
from collections.abc import Sequence
from typing import ClassVar

import msgspec

from ebpfprof.worker.job import Job

_PT_DYNAMIC, _PT_INTERP = 2, 3
_DT_NEEDED, _DT_STRTAB, _DT_RPATH, _DT_RUNPATH = 1, 5, 15, 29
_MAX_TAGS = 1024
_MAX_PATH = 4096


class Needs(msgspec.Struct):
    """Paths are bytes, since they need not be UTF-8."""

    interpreter: bytes
    libraries: list[bytes]
    rpath: bytes
    runpath: bytes


class ListNeeds(Job[Needs]):
    """Files: the binary."""

    urgent: ClassVar[bool] = True

    def run(self, files: Sequence[int]) -> Needs:
        from ebpfprof.binary.elf import ElfFile

        elf = ElfFile(files[0])
        loader, dynamic = map(elf.program_header, (_PT_INTERP, _PT_DYNAMIC))
        table = (
            elf.read_at(dynamic.offset, min(dynamic.size // 16, _MAX_TAGS) * 16) if dynamic else b""
        )
        tags, strings = list(struct.iter_unpack("<qQ", table)), elf.dynamic.get(_DT_STRTAB, 0)

        def texts(wanted: int) -> list[bytes]:
            places = (strings + value for tag, value in tags if tag == wanted)
            return [elf.read(place, _MAX_PATH).partition(b"\0")[0] for place in places]

        path = elf.read_at(loader.offset, min(loader.size, _MAX_PATH)) if loader else b""
        folders = (os.pathsep.encode().join(texts(tag)) for tag in (_DT_RPATH, _DT_RUNPATH))
        return Needs(path.partition(b"\0")[0], texts(_DT_NEEDED), *folders)
