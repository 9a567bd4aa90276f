"""Reads the layout of a JVM's code cache."""

import time
from collections.abc import Sequence
from functools import partial

import msgspec

from ebpfprof.worker.job import Job


class CodeCache(msgspec.Struct):
    """The members of `struct jvm` in bpf/runtimes/hotspot.h."""

    offsets: dict[str, int]
    heaps: list[tuple[int, int, int, int]]
    frame_pointers: bool


class FindCodeCache(Job[CodeCache | None]):
    """Files: the memory of the JVM. None if that is still starting."""

    urgent = True
    seconds = 10.0

    variables: dict[str, int]

    def run(self, files: Sequence[int]) -> CodeCache | None:
        from ebpfprof.runtimes.hotspot import worker
        from ebpfprof.runtimes.hotspot.tables import VmTables
        from ebpfprof.worker.elf.file import BadBinary

        read = partial(worker.read_memory, files[0])
        try:
            started = VmTables(read, self.variables).started
        except BadBinary:  # The loader has not relocated the tables yet.
            started = False
        if not started:
            time.sleep(0.005)
            return None
        tables = VmTables(read, self.variables)
        offsets, heaps = worker.code_offsets(tables), worker.code_heaps(tables)
        return CodeCache(offsets, heaps, worker.keeps_frame_pointers(tables))
