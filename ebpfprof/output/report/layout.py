"""Lines of styled text that fit a terminal. Names from a target are made printable here."""

import os
import textwrap
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from typing import NamedTuple, TextIO

from rich.cells import cell_len

from ebpfprof.common.text import printable, shorten

GAP = 2
"""Between the columns of a table."""
MARGIN = 7
"""The room for a section's title."""
_PIPE_WIDTH = 120
_MIN_WIDTH = 40


class Style(Enum):
    PLAIN = "none"
    STRONG = "bold"
    FAINT = "dim"
    WARNING = "yellow"
    HEADING = "bold cyan"


class Span(NamedTuple):
    text: str
    style: Style = Style.PLAIN


Line = list[Span]


def width_of(stream: TextIO) -> int:
    columns = 0
    with suppress(ValueError):
        columns = int(os.environ.get("COLUMNS", ""))
    with suppress(OSError, ValueError):
        columns = columns or os.get_terminal_size(stream.fileno()).columns
    return max(columns or _PIPE_WIDTH, _MIN_WIDTH)


def cells(text: str) -> int:
    """How many terminal columns the text takes."""
    return cell_len(printable(text))


def fit(text: str, width: int) -> str:
    """Shortens the text in the middle until it takes at most `width` columns."""
    text = printable(text)
    length = width
    while cells(fitted := shorten(text, length)) > width and length > 0:
        length -= 1
    return fitted


def padded(text: str, width: int, align_left: bool) -> str:
    padding = " " * (width - cells(text))
    return text + padding if align_left else padding + text


def paragraph(text: str, width: int, style: Style = Style.PLAIN, hang: int = 0) -> list[Line]:
    lines = textwrap.wrap(
        printable(text), width, subsequent_indent=" " * hang, break_on_hyphens=False
    )
    return [[Span(line, style)] for line in lines]


def named_row(figures: str, name: str, width: int, remark: str = "") -> Line:
    """Figures, a name in bold, and a faint remark where there is room for it."""
    name = fit(name, width - cells(figures))
    room = width - cells(figures + name)
    remark = fit(remark, room) if room > 12 else ""
    return [Span(figures), Span(name, Style.STRONG), Span(remark, Style.FAINT)]


def flow(phrases: Iterable[str], separator: str, width: int) -> list[Line]:
    """Phrases side by side, with a line break only between two of them."""
    lines: list[str] = []
    for phrase in phrases:
        if lines and cells(joined := lines[-1] + separator + phrase) <= width:
            lines[-1] = joined
        else:
            lines.append(fit(phrase, width))
    return [[Span(line)] for line in lines]


def with_margin(title: str, lines: list[Line]) -> list[Line]:
    if not lines:
        return []
    first, *rest = lines
    margin = Span(" " * MARGIN)
    return [[], [Span(title.ljust(MARGIN), Style.HEADING), *first], *([margin, *r] for r in rest)]


def show(lines: Iterable[Line], stream: TextIO) -> None:
    spans = [[Span(printable(span.text), span.style) for span in line] for line in lines]
    if stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        from ebpfprof.output.report.rich_text import coloured

        spans = [[Span(coloured(text, style.value)) for text, style in line] for line in spans]
    text = "".join("".join(span.text for span in line).rstrip() + "\n" for line in spans)
    encoding = getattr(stream, "encoding", None) or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()
