"""A reader's facts. Each is decoded and checked once, when its kind is first asked for."""

from collections import defaultdict
from collections.abc import Container
from typing import TypeVar

import msgspec

from ebpfprof.recording.facts import FACT_TYPES, Fact
from ebpfprof.recording.stack_tables import StackTree

F = TypeVar("F", bound=Fact)


class FactTable:
    def __init__(self, processes: Container[int], stacks: StackTree) -> None:
        self._processes, self._stacks = processes, stacks
        self._undecoded = defaultdict[str, dict[str, tuple[int, str]]](dict)
        self._decoded = defaultdict[str, dict[str, tuple[int, Fact | None]]](dict)
        """By kind and key: the row's serial and its fact, or None if that is damaged."""

    def add(self, serial: int, kind: str, key: str, document: str) -> None:
        self._undecoded[kind][key] = serial, document

    def copy(self) -> "FactTable":
        """A table that later facts do not change."""
        table = FactTable(self._processes, self._stacks)
        table._undecoded.update({kind: dict(rows) for kind, rows in self._undecoded.items()})
        table._decoded.update({kind: dict(rows) for kind, rows in self._decoded.items()})
        return table

    def of_type(self, fact_type: type[F], after_serial: int) -> dict[str, F]:
        rows = self._rows(fact_type.kind, after_serial)
        return {key: fact for key, fact in rows.items() if isinstance(fact, fact_type)}

    def damaged_kinds(self, after_serial: int) -> list[str]:
        kinds = sorted({kind for kind, _ in FACT_TYPES})
        return [kind for kind in kinds if None in self._rows(kind, after_serial).values()]

    def _rows(self, kind: str, after_serial: int) -> dict[str, Fact | None]:
        rows = self._decoded[kind]
        for key, (serial, document) in self._undecoded.pop(kind, {}).items():
            rows[key] = serial, self._decode(kind, key, document)
        return {key: fact for key, (serial, fact) in rows.items() if serial > after_serial}

    def _decode(self, kind: str, key: str, document: str) -> Fact | None:
        fact_type = FACT_TYPES.get((kind, key)) or FACT_TYPES[kind, None]
        try:
            fact = msgspec.json.decode(document, type=fact_type)
        except (msgspec.DecodeError, RecursionError):
            return None
        return fact if fact.is_valid(self._processes, self._stacks.count) else None
