"""Makes a frame's name of the parts that the walker has copied."""

import posixpath
import re
from enum import IntEnum

from ebpfprof.common.symbols import Symbol
from ebpfprof.worker.hooks import Hooks
from ebpfprof.worker.jobs.code import CodeObject, Positions

_ANONYMOUS = "__ANON__"
_KEY_IS_UTF8 = 1
_KINDS = 16
_NUMBERED_EVAL = re.compile(r"^\(eval \d+\)")
"""Each run of an eval has a new number, which would spread its time over thousands of functions."""


class Kind(IntEnum):
    """`enum perl_code`. Code that is no sub is called by its kind: (main), (sort)."""

    SUB = 0
    LEXICAL_SUB = 1
    MAIN = 2
    REQUIRE = 3
    EVAL = 4
    SORT = 5
    REGEX = 6
    DEFER = 7


class PerlHooks(Hooks):
    def symbolize_code(self, series: str, code: CodeObject, at: Positions) -> list[Symbol]:
        """Perl has no bytecode: a frame's position is its line."""
        return [_symbolize(code, line) for line in at]


HOOKS = PerlHooks()


def _symbolize(code: CodeObject, line: int | None) -> Symbol:
    """Subs get the names that `caller` gives them. Anonymous ones get their place too."""
    first_line, kind = divmod(code.first_line, _KINDS)
    name = _decode_key(code.name[0])
    file = _NUMBERED_EVAL.sub("(eval)", code.file[0].decode(errors="replace"))
    if name == _ANONYMOUS and first_line > 0:
        name += f"[{posixpath.basename(file)}:{first_line}]"
    if kind == Kind.SUB:
        name = f"{_decode_key(code.lines)}::{name}"
    elif kind == Kind.REQUIRE:
        name = f"(require {posixpath.basename(file)})"
    elif kind != Kind.LEXICAL_SUB:
        name = f"({Kind(kind).name.lower()})"
    return Symbol(name, file or None, line or None)


def _decode_key(key: bytes) -> str:
    """A hash key is followed by a zero and its flags, unless it was cut short."""
    text, _, flags = key.partition(b"\0")
    is_utf8 = not flags or flags[-1] & _KEY_IS_UTF8
    return text.decode("utf-8" if is_utf8 else "latin-1", errors="replace") or _ANONYMOUS
