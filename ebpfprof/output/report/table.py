"""A table of names and figures, as text or JSON."""

import math
from collections.abc import Iterable
from typing import Self

import msgspec

from ebpfprof.common import text
from ebpfprof.common.errors import UserError
from ebpfprof.output.report.layout import GAP, Line, Span, Style, cells, padded, paragraph

Value = str | int | float | None

_READABLE_NAME = 24


class Column(msgspec.Struct):
    key: str
    title: str
    unit: str
    """A profile's unit, or `share`, `id` or `name`."""

    def spell(self, value: Value) -> str:
        if value is None:
            return "-"
        if isinstance(value, str) or self.unit == "id":
            return text.printable(str(value))
        return text.percent(value) if self.unit == "share" else text.quantity(value, self.unit)


class Table(msgspec.Struct):
    columns: list[Column]
    rows: list[list[Value]]
    total: list[Value] | None = None
    note: str = ""
    title: str = ""

    @classmethod
    def of(cls, columns: list[Column], items: Iterable[object], note: str = "") -> Self:
        """A row for each item. A column's key names one of its attributes."""
        return cls(columns, [[getattr(item, c.key) for c in columns] for item in items], note=note)

    def document(self) -> list[dict[str, Value]]:
        keys = [column.key for column in self.columns]
        return [dict(zip(keys, row, strict=True)) for row in self.rows]

    def sorted_by(self, key: str) -> "Table":
        """Names ascend and figures descend."""
        keys = [column.key for column in self.columns]
        if key not in keys:
            raise UserError(f"This table has no column {key!r}.", f"Sort by {', '.join(keys)}.")
        index = keys.index(key)

        def rank(row: list[Value]) -> tuple[float, str]:
            value = row[index]
            if isinstance(value, str) or value is None:
                return math.inf, value or ""
            return value if self.columns[index].unit == "id" else -value, ""

        return msgspec.structs.replace(self, rows=sorted(self.rows, key=rank))

    def lines(self, width: int, heading: Style = Style.HEADING) -> list[Line]:
        """Names are shortened to fit; numbers never are.

        Figures that would leave the names unreadable go into further blocks, which repeat them.
        """
        rows = [[column.title for column in self.columns]]
        for row in self.rows + ([self.total] if self.total else []):
            rows.append(list(map(Column.spell, self.columns, row)))
        widths = [max(map(cells, column)) for column in zip(*rows, strict=True)]
        styles = [heading, *[Style.PLAIN] * len(self.rows), Style.STRONG]
        lines: list[Line] = []
        for block in self._blocks(widths, width):
            columns = [(widths[i], self.columns[i].unit == "name") for i in block]
            rendered = _aligned([[row[i] for i in block] for row in rows], columns, width)
            lines += [[]] * bool(lines)
            lines += ([Span(row, style)] for row, style in zip(rendered, styles, strict=False))
        return lines + paragraph(self.note, width, Style.FAINT)

    def _blocks(self, widths: list[int], width: int) -> list[list[int]]:
        """Splits the columns into blocks that fit, each with all the names and ids."""
        keys = [i for i, column in enumerate(self.columns) if column.unit in ("name", "id")]
        taken = sum(min(widths[i], _READABLE_NAME) + GAP for i in keys)
        room = max(width - taken, width // 3) + GAP
        blocks: list[list[int]] = [[]]
        for index in (i for i in range(len(widths)) if i not in keys):
            if blocks[-1] and sum(widths[i] + GAP for i in (*blocks[-1], index)) > room:
                blocks.append([])
            blocks[-1].append(index)
        return [sorted(keys + block) for block in blocks]


def _aligned(rows: list[list[str]], columns: list[tuple[int, bool]], width: int) -> list[str]:
    if sum(wanted + GAP for wanted, _ in columns) > width + GAP:
        from ebpfprof.output.report.rich_text import narrowed

        return narrowed(rows, columns, width)
    widths, is_name = zip(*columns, strict=True)
    return [(" " * GAP).join(map(padded, row, widths, is_name)).rstrip() for row in rows]
