"""The daemon's configuration file."""

import re
from pathlib import Path
from typing import Any, Literal

import click
import msgspec

from ebpfprof.capture.collectors.rules import LABELS, Rule
from ebpfprof.cli.options import number
from ebpfprof.common.collectors import flags, switches
from ebpfprof.common.errors import UserError
from ebpfprof.common.text import alternatives, parse_duration
from ebpfprof.common.toml_file import read_toml

_MANUAL = "docs/system.md"
_SIZE = re.compile(r"(\d{1,9}(?:\.\d+)?) ?([MGT])(i?)B?", re.IGNORECASE)
_LONGEST_S = 3650 * 86400


class _RetentionTable(msgspec.Struct, frozen=True):
    seconds_for: str | None = None
    minutes_for: str | None = None
    age: str | None = None
    size: str | None = None


class _GeneralFlags(msgspec.Struct, frozen=True):
    """The keys are the names of the flags' parameters."""

    cgroup: str | None = None
    output: str | None = None
    listen: str | None = None
    token_file: str | None = None
    metrics_functions: int | None = None
    push: str | None = None
    push_tenant: str | None = None
    hz: int | None = None
    unwind: Literal["auto", "dwarf"] | None = None
    max_overhead: float | str | None = None


def _schema() -> type[Any]:
    """Adds the collectors' flags, except those that repeat, and a rule key for each switch."""

    def optional(types: dict[str, Any]) -> list[tuple[str, Any, Any]]:
        return [(name, kind | None, None) for name, kind in types.items()]

    own = {f.name: Literal[f.choices] if f.choices else bool for f in flags() if not f.metavar}
    rule_keys = dict.fromkeys(LABELS, str) | dict.fromkeys(switches(), bool)
    rule: Any = msgspec.defstruct("Rule", optional(rule_keys))
    fields: list[Any] = [
        *optional(own),
        ("retention", _RetentionTable, _RetentionTable()),
        ("process", list[rule], []),
    ]
    return msgspec.defstruct("Config", fields, bases=(_GeneralFlags,))


def load(context: click.Context, path: Path) -> tuple[dict[str, int], list[Rule]]:
    """Makes the file's values the flags' defaults. Returns the retention and the rules."""
    config = read_toml(path, _schema(), _MANUAL)
    defaults: dict[str, Any] = {}
    for flag in context.command.params:
        if (value := getattr(config, flag.name or "", None)) is None:
            continue
        if flag.name in ("output", "token_file"):
            value = path.parent / value
        elif flag.name == "max_overhead":
            value = str(value)
        try:
            if "\0" in str(value):
                raise click.BadParameter("it holds a NUL character.")
            flag.process_value(context, value)
        except click.BadParameter as error:
            raise UserError(f"{path}: `{flag.name}`: {error.message}", f"See {_MANUAL}.") from None
        defaults[flag.name or ""] = value
    context.default_map = defaults
    rules = [_rule(path, index, table) for index, table in enumerate(config.process)]
    return {key: _limit(path, key, text) for key, text in _given(config.retention).items()}, rules


def _given(table: msgspec.Struct) -> dict[str, Any]:
    return {key: value for key, value in msgspec.structs.asdict(table).items() if value is not None}


def _rule(path: Path, index: int, table: msgspec.Struct) -> Rule:
    given = _given(table)
    patterns = {label: given.pop(label) for label in LABELS if label in given}
    if not given:
        names = alternatives([f"`{name}`" for name in switches()])
        raise UserError(f"{path}: `process[{index}]` switches nothing.", f"Give it {names}.")
    return Rule(patterns, given)


def _limit(path: Path, key: str, text: str) -> int:
    cause = f"{path}: `retention.{key}` cannot be {text!r}."
    if key == "size":
        if (size := _SIZE.fullmatch(text.strip())) and float(size[1]) >= 1:
            unit: int = (1024 if size[3] else 1000) ** ("MGT".index(size[2].upper()) + 2)
            return round(float(size[1]) * unit)
        raise UserError(cause, 'Give a size from "1 MB" up, such as "500 MB" or "2 GiB".')
    seconds, least = number(text, parse_duration), 60 if key == "seconds_for" else 3600
    if not least <= seconds <= _LONGEST_S:
        shortest = "1m" if least == 60 else "1h"
        raise UserError(cause, f'Give a time from "{shortest}" to "3650d", such as "12h" or "7d".')
    return round(seconds)
