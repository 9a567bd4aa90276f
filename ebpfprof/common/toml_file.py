"""Reads a TOML file of the user's into a Struct, and says what is wrong with it."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from ebpfprof.common.errors import UserError

T = TypeVar("T")

MAX_BYTES = 1 << 20
_TOML_TYPES = {"object": "table", "str": "string", "int": "integer", "bool": "true or false"}


def parse_toml(path: Path, remedy: str) -> dict[str, Any]:
    """`remedy` is for bad syntax. The encoding and the line ends may be any editor's."""
    import tomllib

    wrong_file = "Give the path of a TOML file."
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.", wrong_file) from None
    if len(data) > MAX_BYTES:
        raise UserError(f"{path}: it is too large.", wrong_file)
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    text = re.sub(r"\r\n?", "\n", data.decode(encoding, "replace")).replace("\xa0", " ")
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not valid TOML: {error}.", remedy) from None
    # An old code page does no harm in a comment.
    if "\ufffd" in str(document):
        raise UserError(f"{path}: a key or a value is not UTF-8.", "Save the file as UTF-8.")
    return document


def read_toml(path: Path, shape: type[T], manual: str) -> T:
    """`manual` is the page that lists the keys."""
    document = parse_toml(path, f"See {manual}.")
    _check_keys(path, document, inspect.type_info(shape), "")
    try:
        return msgspec.convert(document, shape)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        problem = re.sub(r"`(\w+)", lambda name: f"`{_TOML_TYPES.get(name[1], name[1])}", problem)
        problem = problem.replace(" | null", "").replace("`", "")
        where = f"{path}: `{key}" if key else str(path)
        raise UserError(f"{where}: {problem[:1].lower()}{problem[1:]}.", f"See {manual}.") from None


def nearest(word: str, known: Collection[str], noun: str = "keys") -> str:
    """A remedy for a word that is not one of the known ones."""
    import difflib

    close = difflib.get_close_matches(word[:100].lower(), known, 1, 0.5)
    guess = f"Did you mean `{close[0]}`? " if close else ""
    return f"{guess}The {noun} here are {', '.join(known)}."


def _check_keys(path: Path, value: object, shape: inspect.Type, where: str) -> None:
    if isinstance(shape, inspect.UnionType):
        for member in shape.types:
            _check_keys(path, value, member, where)
    elif isinstance(shape, inspect.ListType) and isinstance(value, list):
        for index, item in enumerate(value):
            _check_keys(path, item, shape.item_type, f"{where}[{index}]")
    elif isinstance(shape, inspect.LiteralType) and isinstance(value, str):
        if value not in shape.values:
            known = list(map(str, shape.values))
            raise UserError(
                f"{path}: `{where}` cannot be {value!r}.", nearest(value, known, "values")
            )
    elif isinstance(shape, inspect.StructType) and isinstance(value, dict):
        fields = {field.encode_name: field.type for field in shape.fields}
        for key, item in value.items():
            name = f"{where}.{key}" if where else key
            if key not in fields:
                raise UserError(f"{path}: unknown key `{name}`.", nearest(key, list(fields)))
            _check_keys(path, item, fields[key], name)
