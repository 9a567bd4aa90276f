"""Reads a TOML file that says where an allocator's functions have their arguments."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from ebpfprof.common.errors import UserError
from ebpfprof.common.text import shorten
from ebpfprof.common.toml_file import nearest, parse_toml

_MAX_LOADS = 2
_MAX_FUNCTIONS = 32
_ARGUMENTS = 6
_KEYS = {
    "alloc": ("function", "size", "pool", "name", "return_probe"),
    "free": ("function", "object", "pool", "name"),
    "reset": ("function", "pool", "name"),
}
"""The first two of each are required."""
_NAME = re.compile(r"[\w.$]{1,1024}", re.ASCII)
_NUMBER = r"(?:0x[0-9a-f]{1,8}|[0-9]{1,10})"
_TERM = re.compile(
    rf"(?:arg(?P<argument>[0-9])|(?P<constant>{_NUMBER})|u(?P<bits>8|16|32|64) *\[(?P<inner>.*)\])"
    rf"(?: *(?P<sign>[-+]) *(?P<offset>{_NUMBER}))?"
)
_FORMS = 'Write it like "arg0", "64", "arg0 + 48" or "u32[arg0 + 8]"; arguments are arg0 to arg5.'


class Expression(msgspec.Struct, frozen=True):
    """An argument, or 0. Each load adds its offset and reads its bytes; `offset` is added last."""

    argument: int | None = None
    loads: tuple[tuple[int, int], ...] = ()
    offset: int = 0


class DeclaredFunction(msgspec.Struct, frozen=True):
    kind: str
    function: str
    pool: Expression = Expression()
    size: Expression = Expression()
    name: Expression = Expression()
    object: Expression = Expression()
    return_probe: bool = False

    @property
    def arguments(self) -> int:
        values = (self.pool, self.size, self.name, self.object)
        return max((p.argument + 1 for p in values if p.argument is not None), default=0)


class Declaration(msgspec.Struct, frozen=True):
    allocator: str
    functions: tuple[DeclaredFunction, ...]


def shipped() -> list[Declaration]:
    return [read_declaration(path) for path in sorted(Path(__file__).parent.glob("*.toml"))]


def read_declaration(path: Path) -> Declaration:
    """The allocator is named after the file."""
    document = parse_toml(path, 'Each line is like [[alloc]] or size = "arg1".')
    try:
        return Declaration(path.stem, _functions(document))
    except UserError as error:
        raise UserError(f"{path}: {error.cause}.", error.remedy) from None


def _functions(document: Mapping[str, object]) -> tuple[DeclaredFunction, ...]:
    functions: dict[str, DeclaredFunction] = {}
    for kind, tables in document.items():
        if kind not in _KEYS:
            misplaced = any(kind in keys for keys in _KEYS.values())
            under = "Put it under [[alloc]], [[free]] or [[reset]]."
            hint = under if misplaced else nearest(kind, _KEYS)
            raise UserError(f"unknown key `{shorten(kind, 40)}`", hint)
        for number, table in enumerate(tables if isinstance(tables, list) else [tables], 1):
            function = _function(f"[[{kind}]] number {number}", kind, table)
            if functions.setdefault(function.function, function) is not function:
                raise UserError(
                    f"`{function.function}` is declared twice", "Remove one of the two."
                )
    if not any(function.kind == "alloc" for function in functions.values()):
        raise UserError(
            "there is no [[alloc]] table", "Declare at least one function that allocates."
        )
    if len(functions) > _MAX_FUNCTIONS:
        raise UserError(
            f"it declares {len(functions)} functions", f"Declare at most {_MAX_FUNCTIONS}."
        )
    return tuple(functions.values())


def _function(where: str, kind: str, table: object) -> DeclaredFunction:
    if not isinstance(table, dict):
        raise UserError(
            f"`{kind}` is not a table", f'Write [[{kind}]], and function = "…" below it.'
        )
    for key in table:
        if key not in _KEYS[kind]:
            raise UserError(
                f"unknown key `{shorten(key, 40)}` in {where}", nearest(key, _KEYS[kind])
            )
    required = _KEYS[kind][:2]
    if missing := [key for key in required if key not in table]:
        remedy = f"It needs {' and '.join(required)}."
        raise UserError(f"`{missing[0]}` is missing from {where}", remedy)
    declared = DeclaredFunction(kind, "")
    for key, value in table.items():
        parsed: Any
        if key == "function":
            good = isinstance(value, str) and _NAME.fullmatch(value.strip())
            parsed = value.strip() if good else None
            remedy = "Give its name as `nm` prints it, in quotes; a C++ name stays mangled."
        elif key == "return_probe":
            parsed, remedy = value if isinstance(value, bool) else None, "Write true or false."
        else:
            parsed, remedy = _expression(str(value).lower(), _MAX_LOADS), _FORMS
        if parsed is None:
            raise UserError(f"`{key}` in {where} cannot be {shorten(repr(value), 40)}", remedy)
        declared = replace(declared, **{key: parsed})
    return declared


def _expression(text: str, loads_left: int) -> Expression | None:
    if not (term := _TERM.fullmatch(text.strip())):
        return None
    if term["argument"]:
        value = Expression(int(term["argument"]))
    elif term["constant"]:
        value = Expression(offset=_number(term["constant"]))
    elif loads_left and (inner := _expression(term["inner"], loads_left - 1)):
        value = Expression(inner.argument, (*inner.loads, (inner.offset, int(term["bits"]) // 8)))
    else:
        return None
    offset = value.offset + _number(term["offset"] or "0") * (-1 if term["sign"] == "-" else 1)
    fits = abs(offset) < 2**31 and (value.argument or 0) < _ARGUMENTS
    return replace(value, offset=offset) if fits else None


def _number(text: str) -> int:
    return int(text, 16 if text.startswith("0x") else 10)
