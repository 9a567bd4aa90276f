"""A table of `report --table`, as text or JSON."""

import math
from typing import Any, NamedTuple

from ebpfprof import text
from ebpfprof.errors import UserError
from ebpfprof.report.layout import Line, Span, Style, cells, fit, paragraph

Value = str | int | float | None

_GAP = "  "
_NARROWEST_NAME = 6


class Column(NamedTuple):
    key: str
    title: str
    unit: str
    """A profile's unit, or `share`, `id` or `name`."""

    def spell(self, value: Value) -> str:
        if value is None:
            return "-"
        if isinstance(value, str) or self.unit == "id":
            return str(value)
        return text.percent(value) if self.unit == "share" else text.quantity(value, self.unit)


class Table(NamedTuple):
    columns: list[Column]
    rows: list[list[Value]]
    total: list[Value] | None = None
    note: str = ""

    def document(self) -> list[dict[str, Any]]:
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

        return self._replace(rows=sorted(self.rows, key=rank))

    def lines(self, width: int) -> list[Line]:
        """Names are shortened to fit; numbers never are."""
        rows = [[column.title for column in self.columns]]
        styles = [Style.HEADING, *[Style.PLAIN] * len(self.rows), Style.STRONG]
        for row in self.rows + ([self.total] if self.total else []):
            rows.append(list(map(Column.spell, self.columns, row)))
        widths = [max(map(cells, column)) for column in zip(*rows, strict=True)]
        names = [index for index, column in enumerate(self.columns) if column.unit == "name"]
        for _ in range(sum(widths) + len(_GAP) * (len(widths) - 1) - width if names else 0):
            widest = max(names, key=widths.__getitem__)
            if widths[widest] <= _NARROWEST_NAME:
                break
            widths[widest] -= 1

        def padded(column: Column, cell: str, room: int) -> str:
            cell = fit(cell, room)
            padding = " " * (room - cells(cell))
            return cell + padding if column.unit == "name" else padding + cell

        lines = [
            [Span(_GAP.join(map(padded, self.columns, row, widths)).rstrip(), style)]
            for row, style in zip(rows, styles, strict=False)
        ]
        return lines + paragraph(self.note, width, Style.FAINT)
