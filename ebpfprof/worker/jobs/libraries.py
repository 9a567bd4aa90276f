"""What the loader will map for a program."""

import os
from collections.abc import Sequence

import msgspec

from ebpfprof.worker.job import Job

_MAX_TAGS = 1024
_MAX_PATH = 4096


class Dependencies(msgspec.Struct):
    """Paths are bytes, since they need not be UTF-8."""

    interpreter: bytes
    libraries: list[bytes]
    rpath: bytes
    runpath: bytes


class ListDependencies(Job[Dependencies]):
    """Files: the binary."""

    urgent = cacheable = True

    def run(self, files: Sequence[int]) -> Dependencies:
        from ebpfprof.worker.elf.file import ElfFile

        elf = ElfFile(files[0])
        loader = elf.program_header("PT_INTERP")
        tags, strings = elf.dynamic_entries()[:_MAX_TAGS], elf.dynamic.get("DT_STRTAB", 0)

        def texts(wanted: str) -> list[bytes]:
            places = (strings + value for tag, value in tags if tag == wanted)
            return [elf.read(place, _MAX_PATH).partition(b"\0")[0] for place in places]

        path = elf.read_at(loader.offset, min(loader.size, _MAX_PATH)) if loader else b""
        folders = (os.pathsep.encode().join(texts(tag)) for tag in ("DT_RPATH", "DT_RUNPATH"))
        return Dependencies(path.partition(b"\0")[0], texts("DT_NEEDED"), *folders)
