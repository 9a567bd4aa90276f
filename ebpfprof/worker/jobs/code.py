"""Finds an interpreter's parts in its binary, and names frames from copies of code objects."""

from collections.abc import Callable, Iterator, Sequence

import msgspec

from ebpfprof.common.symbols import Symbol
from ebpfprof.worker.job import Job

_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}

LineAt = Callable[[int], int | None]
"""Gives the line of the instruction with this index."""
Text = tuple[bytes, int]
"""With the width of a character, or 0 for UTF-8."""


class CodeObject(msgspec.Struct, array_like=True, gc=False):
    """A part is cut short where it was too long or could not be read."""

    first_line: int
    name: Text = (b"", 0)
    file: Text = (b"", 0)
    lines: bytes = b""
    line_index: bytes = b""


Positions = list[int | None]
"""In one code object: each an instruction's index plus 1."""


class FindSettings(Job[dict[str, int]]):
    """Runs a runtime's `Hooks.find_settings`. Files: the binary."""

    urgent = cacheable = True

    runtime: str
    series: str

    def run(self, files: Sequence[int]) -> dict[str, int]:
        from ebpfprof.worker.elf.file import ElfFile
        from ebpfprof.worker.hooks import all_hooks
        from ebpfprof.worker.symbolize.sources import SymbolSources

        elf, hooks = ElfFile(files[0]), all_hooks()[self.runtime]
        return hooks.find_settings(self.series, elf, SymbolSources.of(elf))


class SymbolizeCode(Job[list[list[Symbol]]]):
    runtime: str
    series: str
    wanted: list[tuple[CodeObject, Positions]]

    def run(self, files: Sequence[int]) -> list[list[Symbol]]:
        from ebpfprof.worker.hooks import all_hooks

        symbolize = all_hooks()[self.runtime].symbolize_code
        return [[symbol] for each in self.wanted for symbol in symbolize(self.series, *each)]


def by_line_table(code: CodeObject, positions: Positions, line_at: LineAt) -> Iterator[Symbol]:
    name, file = _decode(code.name), _decode(code.file) or None
    for position in positions:
        line = code.first_line if position == 0 else position and line_at(position - 1)
        known = line if line and 0 < line < 2**31 else None
        yield Symbol(name or "[unknown]", file, known, named=bool(name))


def _decode(text: Text) -> str:
    return text[0].decode(_ENCODINGS.get(text[1], "utf-8"), errors="replace")
