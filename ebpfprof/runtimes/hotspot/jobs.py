"""Reads the layout of a JVM's code cache, and names the methods that the kernel finds there."""

import time
from collections.abc import Sequence
from typing import ClassVar

import msgspec

from ebpfprof.common.symbols import Symbol
from ebpfprof.worker.job import Job
from ebpfprof.worker.jobs.code import CodeObject
from ebpfprof.worker.jobs.perf_map import UNKNOWN_CODE


class CodeCache(msgspec.Struct):
    """The members of `struct jvm` in bpf/runtimes/hotspot.h."""

    offsets: dict[str, int]
    heaps: list[tuple[int, int, int, int]]
    frame_pointers: bool


class FindCodeCache(Job[CodeCache | None]):
    """Files: the memory of the JVM. None if that is still starting."""

    urgent: ClassVar[bool] = True
    seconds: ClassVar[float] = 10.0
    variables: dict[str, int]

    def run(self, files: Sequence[int]) -> CodeCache | None:
        from ebpfprof.runtimes.hotspot.worker import VmTables
        from ebpfprof.worker.elf.file import BadBinary

        try:
            started = VmTables(files[0], self.variables).started
        except BadBinary:  # The loader has not relocated the tables yet.
            started = False
        if not started:
            time.sleep(0.005)
            return None
        tables = VmTables(files[0], self.variables)
        return CodeCache(tables.offsets(), tables.heaps(), tables.is_set("PreserveFramePointer"))


class SymbolizeJvmCode(Job[list[list[Symbol]]]):
    wanted: list[tuple[CodeObject, list[int | None]]]
    """As for `SymbolizeBytecode`. A method has its class in place of a file; a stub has none."""

    def run(self, files: Sequence[int]) -> list[list[Symbol]]:
        return [[_symbol(code)] for code, positions in self.wanted for _ in positions]


def _symbol(code: CodeObject) -> Symbol:
    holder, name = (
        text.partition(b"\0")[0].decode(errors="replace") for text, _ in (code.file, code.name)
    )
    # A hidden class, such as a lambda's, has a plus where Java shows a slash.
    holder = holder.replace("/", ".").replace("+0x", "/0x")
    return Symbol(f"{holder}.{name}" if holder else name) if name else UNKNOWN_CODE
