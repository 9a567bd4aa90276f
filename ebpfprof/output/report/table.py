"""A table of names and figures, as text or JSON."""

import math
from collections.abc import Iterable

import msgspec
import rich.table
from rich.console import Console, ConsoleOptions
from rich.segment import Segment
from rich.text import Text

from ebpfprof.common import text
from ebpfprof.common.errors import UserError
from ebpfprof.output.report.layout import Line, Span, Style, cells, fit, paragraph

Value = str | int | float | None

_GAP = 2
_NARROWEST_NAME = 6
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
            return str(value)
        return text.percent(value) if self.unit == "share" else text.quantity(value, self.unit)


class Table(msgspec.Struct):
    columns: list[Column]
    rows: list[list[Value]]
    total: list[Value] | None = None
    note: str = ""
    title: str = ""

    @classmethod
    def of(cls, columns: list[Column], items: Iterable[object], note: str = "") -> "Table":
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
            rendered = self._render(rows, {index: widths[index] for index in block}, width)
            lines += [[]] * bool(lines)
            lines += ([Span(row, style)] for row, style in zip(rendered, styles, strict=False))
        return lines + paragraph(self.note, width, Style.FAINT)

    def _blocks(self, widths: list[int], width: int) -> list[list[int]]:
        """Splits the columns into blocks that fit, each with all the names and ids."""
        keys = [i for i, column in enumerate(self.columns) if column.unit in ("name", "id")]
        taken = sum(min(widths[i], _READABLE_NAME) + _GAP for i in keys)
        room = max(width - taken, width // 3) + _GAP
        blocks: list[list[int]] = [[]]
        for index in (i for i in range(len(widths)) if i not in keys):
            if blocks[-1] and sum(widths[i] + _GAP for i in (*blocks[-1], index)) > room:
                blocks.append([])
            blocks[-1].append(index)
        return [sorted(keys + block) for block in blocks]

    def _render(self, rows: list[list[str]], widths: dict[int, int], width: int) -> list[str]:
        """Lays out the columns in `widths`. rich narrows the widest names until they all fit."""
        grid = rich.table.Table.grid(padding=(0, _GAP, 0, 0), pad_edge=True)
        narrowest = 0
        for index, wanted in widths.items():
            is_name = self.columns[index].unit == "name"
            grid.add_column(justify="left" if is_name else "right", no_wrap=not is_name)
            narrowest += _GAP + (min(wanted, _NARROWEST_NAME) if is_name else wanted)
        for row in rows:
            grid.add_row(*(_Cell(text.printable(row[index])) for index in widths))
        lines = Console(width=max(width + _GAP, narrowest), height=1).render_lines(grid, pad=False)
        return ["".join(segment.text for segment in line).rstrip() for line in lines]


class _Cell(Text):
    """Text that loses its middle when it is too long, where rich would wrap it or cut its end."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> list[Segment]:
        fitted = fit(self.plain, options.max_width)
        indent = options.max_width - cells(fitted) if options.justify == "right" else 0
        return [Segment(" " * indent + fitted)]
