"""What the report asks of rich: colours, and tables that are too wide for the terminal.

These parts of rich take 20 ms to import, so this module is imported only when it is needed.
Names from a target reach rich as plain text, never as markup.
"""

from rich.cells import cell_len
from rich.color import ColorSystem
from rich.console import Console, ConsoleOptions
from rich.segment import Segment
from rich.style import Style
from rich.table import Table
from rich.text import Text

from ebpfprof.output.report.layout import GAP, fit, padded

_NARROWEST_NAME = 6

cell_len("漢")  # Makes rich import its table of character widths now, and not on first use.


def coloured(text: str, style: str) -> str:
    return Style.parse(style).render(text, color_system=ColorSystem.STANDARD)


def narrowed(rows: list[list[str]], columns: list[tuple[int, bool]], width: int) -> list[str]:
    """Shortens the widest names until the rows fit. A column is its width, and if it has names."""
    grid = Table.grid(padding=(0, GAP, 0, 0), pad_edge=True)
    narrowest = 0
    for wanted, is_name in columns:
        grid.add_column(justify="left" if is_name else "right", no_wrap=not is_name)
        narrowest += GAP + (min(wanted, _NARROWEST_NAME) if is_name else wanted)
    for row in rows:
        grid.add_row(*map(_Cell, row))
    lines = Console(width=max(width + GAP, narrowest), height=1).render_lines(grid, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


class _Cell(Text):
    """Text that loses its middle when it is too long, where rich would wrap it or cut its end."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> list[Segment]:
        room = options.max_width
        return [Segment(padded(fit(self.plain, room), room, options.justify != "right"))]
