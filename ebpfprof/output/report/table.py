"""A table of `report --table`, as text or JSON."""

import math
from typing import Any, NamedTuple

from ebpfprof.common import text
from ebpfprof.common.errors import UserError
from ebpfprof.output.report.layout import Line, Span, Style, cells, fit, paragraph

Value = str | int | float | None

_GAP = "  "
_NARROWEST_NAME = 6
_READABLE_NAME = 24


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

    def padded(self, cell: str, room: int) -> str:
        cell = fit(cell, room)
        padding = " " * (room - cells(cell))
        return cell + padding if self.unit == "name" else padding + cell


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
            rooms = self._rooms({index: widths[index] for index in block}, width)
            lines += [[]] * bool(lines)
            for texts, style in zip(rows, styles, strict=False):
                padded = (self.columns[i].padded(texts[i], room) for i, room in rooms.items())
                lines.append([Span(_GAP.join(padded).rstrip(), style)])
        return lines + paragraph(self.note, width, Style.FAINT)

    def _blocks(self, widths: list[int], width: int) -> list[list[int]]:
        """The indexes of each block's columns."""
        keys = [i for i, column in enumerate(self.columns) if column.unit in ("name", "id")]
        taken = sum(min(widths[i], _READABLE_NAME) + len(_GAP) for i in keys)
        room = max(width - taken, width // 3) + len(_GAP)
        blocks: list[list[int]] = [[]]
        for index in (i for i in range(len(widths)) if i not in keys):
            if blocks[-1] and sum(widths[i] + len(_GAP) for i in (*blocks[-1], index)) > room:
                blocks.append([])
            blocks[-1].append(index)
        return [sorted(keys + block) for block in blocks]

    def _rooms(self, widths: dict[int, int], width: int) -> dict[int, int]:
        """The widths, with the widest names cut down until all fit."""
        rooms = dict(widths)
        names = [index for index in rooms if self.columns[index].unit == "name"]
        for _ in range(sum(rooms.values()) + len(_GAP) * (len(rooms) - 1) - width if names else 0):
            widest = max(names, key=rooms.__getitem__)
            if rooms[widest] <= _NARROWEST_NAME:
                break
            rooms[widest] -= 1
        return rooms
