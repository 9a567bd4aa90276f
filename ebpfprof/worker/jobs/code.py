"""Names the frames of interpreters, from copies of their code objects."""

from collections.abc import Callable, Sequence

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


class SymbolizeBytecode(Job[list[list[Symbol]]]):
    """Each interpreter has a subclass, which decodes its line tables."""

    wanted: list[tuple[CodeObject, list[int | None]]]
    """Each with positions in it: an instruction's index plus 1."""

    def lines(self, code: CodeObject) -> LineAt:
        raise NotImplementedError

    def run(self, files: Sequence[int]) -> list[list[Symbol]]:
        symbols = []
        for code, positions in self.wanted:
            name, file = _decode(code.name), _decode(code.file) or None
            line_at = self.lines(code)
            for position in positions:
                line = position and line_at(position - 1)
                line = code.first_line if position == 0 else line
                known = line if line and 0 < line < 2**31 else None
                symbols.append([Symbol(name or "[unknown]", file, known, named=bool(name))])
        return symbols


def _decode(text: Text) -> str:
    return text[0].decode(_ENCODINGS.get(text[1], "utf-8"), errors="replace")
