"""The files that can name one binary's code, each checked to belong to it."""

import lzma
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple, Self

from ebpfprof.worker.elf.file import BadBinary, ElfFile, unless_corrupt
from ebpfprof.worker.hooks import FunctionTable, ask_runtimes
from ebpfprof.worker.symbolize.extents import Extents
from ebpfprof.worker.symbolize.symbol_table import Definition, SymbolTable

_MAX_MINI_DEBUG_INFO = 256 << 20
_CHUNK = 1 << 20


class DebugId(NamedTuple):
    build_id: str
    debug_link_crc: int | None

    @classmethod
    def of(cls, binary: ElfFile) -> Self:
        link = unless_corrupt(lambda: binary.debug_link)
        return cls(binary.build_id, link[1] if link else None)

    def matches(self, candidate: ElfFile) -> bool:
        if self.build_id and candidate.build_id:
            return self.build_id == candidate.build_id
        return self.debug_link_crc is not None and self.debug_link_crc == _crc(candidate)


class SymbolSources:
    """A binary and its debug files. The descriptors stay the caller's."""

    def __init__(self, files: Sequence[ElfFile]) -> None:
        self.files = list(files)
        self.binary = next(filter(_has_code, self.files), None)
        self.extents = Extents(self.binary, self.files)

    @classmethod
    def of(cls, binary: ElfFile, candidates: Sequence[int] = ()) -> Self:
        return cls([binary, *matching(DebugId.of(binary), candidates)])

    def find(self, name: str) -> Definition | None:
        """The function or variable with this mangled name, exported or not."""
        found = next((found for table in self.tables() if (found := table.find(name))), None)
        return found or (self.runtime_table.definition(name) if self.runtime_table else None)

    def functions(self, text: str, anywhere: bool = False) -> Iterator[tuple[str, Definition]]:
        for table in self.tables():
            yield from table.functions_with(text.encode(), anywhere)

    def tables(self) -> Iterator[SymbolTable]:
        """Each is read only when the caller asks for more than the one before."""
        if self.static_table:
            yield self.static_table
        if self.dynamic_table:
            yield self.dynamic_table
        if self.mini_table:
            yield self.mini_table

    @property
    def dwarf(self) -> list[ElfFile]:
        """The fullest first: a binary may have debug info for a library that it links only."""
        sizes = {file: h.size for file in self.files if (h := file.section_header(".debug_info"))}
        return sorted(sizes, key=lambda file: -sizes[file])

    @cached_property
    def static_table(self) -> SymbolTable | None:
        """The fullest: a binary may have been stripped of its local symbols only."""
        tables = [unless_corrupt(SymbolTable.static, file) for file in self.files]
        return max(filter(None, tables), key=lambda table: table.nbytes, default=None)

    @cached_property
    def dynamic_table(self) -> SymbolTable | None:
        return unless_corrupt(SymbolTable.dynamic, self.binary) if self.binary else None

    @cached_property
    def mini_table(self) -> SymbolTable | None:
        """MiniDebugInfo: the functions that are not exported."""
        return unless_corrupt(_mini_debug_info, self.binary) if self.binary else None

    @cached_property
    def runtime_table(self) -> FunctionTable | None:
        if self.binary is None:
            return None
        return ask_runtimes(lambda hooks: unless_corrupt(hooks.function_table, self.binary))

    @cached_property
    def problem(self) -> str | None:
        """What the binary's frames lack, and why."""
        return ask_runtimes(lambda hooks: unless_corrupt(hooks.names_problem, self))

    @property
    def nbytes(self) -> int:
        """The size of the tables that have been read so far."""
        return sum(getattr(part, "nbytes", 0) for part in vars(self).values())


def matching(identity: DebugId, candidates: Sequence[int]) -> Iterator[ElfFile]:
    for descriptor in candidates:
        with suppress(BadBinary):
            if identity.matches(candidate := ElfFile(descriptor)):
                yield candidate


def _has_code(file: ElfFile) -> bool:
    """A debug file has only the headers of the sections that hold code."""
    code = (section for section in file.sections if section.executable)
    return not file.sections or any(section.type != "SHT_NOBITS" for section in code)


def _crc(file: ElfFile) -> int:
    crc = 0
    for offset in range(0, file.size, _CHUNK):
        crc = zlib.crc32(file.read_at(offset, min(_CHUNK, file.size - offset)), crc)
    return crc


def _mini_debug_info(binary: ElfFile) -> SymbolTable | None:
    section = binary.section(".gnu_debugdata")
    if section is None:
        return None
    try:
        unpacker = lzma.LZMADecompressor(memlimit=_MAX_MINI_DEBUG_INFO)
        image = unpacker.decompress(section.data, _MAX_MINI_DEBUG_INFO)
    except lzma.LZMAError as error:
        raise BadBinary("its MiniDebugInfo is corrupt") from error
    with open(os.memfd_create("MiniDebugInfo"), "wb") as file:
        file.write(image)
        file.flush()
        return SymbolTable.static(ElfFile(file.fileno()))
