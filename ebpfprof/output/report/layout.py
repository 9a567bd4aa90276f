"""Lines of styled text that fit a terminal. All text is made printable here, on its way out."""

import os
import textwrap
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from typing import NamedTuple, TextIO

from ebpfprof.common.text import printable, shorten

_PIPE_WIDTH = 120
_MIN_WIDTH = 40


class Style(Enum):
    PLAIN = ""
    STRONG = "1"
    FAINT = "2"
    WARNING = "33"
    HEADING = "1;36"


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
    """The columns that the text takes when shown."""
    text = printable(text)
    if text.isascii():
        return len(text)
    return len(text) + sum(unicodedata.east_asian_width(c) in "WF" for c in text)


def fit(text: str, width: int) -> str:
    text = printable(text)
    length = width
    while cells(fitted := shorten(text, length)) > width and length > 0:
        length -= 1
    return fitted


def paragraph(text: str, width: int, style: Style = Style.PLAIN, hang: int = 0) -> list[Line]:
    lines = textwrap.wrap(
        printable(text), width, subsequent_indent=" " * hang, break_on_hyphens=False
    )
    return [[Span(line, style)] for line in lines]


def flow(phrases: Iterable[str], separator: str, width: int) -> list[Line]:
    """Phrases side by side, with a line break only between two of them."""
    lines: list[str] = []
    for phrase in phrases:
        if lines and cells(joined := lines[-1] + separator + phrase) <= width:
            lines[-1] = joined
        else:
            lines.append(fit(phrase, width))
    return [[Span(line)] for line in lines]


def show(lines: Iterable[Line], stream: TextIO) -> None:
    colour = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"

    def painted(span: Span) -> str:
        text = printable(span.text)
        return f"\x1b[{span.style.value}m{text}\x1b[0m" if colour and span.style.value else text

    text = "".join("".join(map(painted, line)).rstrip() + "\n" for line in lines)
    encoding = getattr(stream, "encoding", None) or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()
