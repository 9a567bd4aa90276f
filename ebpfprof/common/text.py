"""Numbers in words, and untrusted text made safe to show."""

import math
import re

_DURATION = re.compile(r"(\d+\.?\d*|\.\d+)\s*(ms|s|m|h|d)?")
_SECONDS = {"ms": 0.001, "s": 1, None: 1, "m": 60, "h": 3600, "d": 86400}


def printable(text: str) -> str:
    """The text with escapes, line breaks and direction overrides spelled out, as in `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def c_string(data: bytes) -> str:
    return data.partition(b"\0")[0].decode(errors="replace")


def shorten(text: str, width: int) -> str:
    """At most `width` characters. The middle goes, since both ends of a name tell."""
    if len(text) <= width:
        return text
    if width < 5:
        return text[: max(width, 0)]
    tail = (width - 2) // 2
    return f"{text[: width - 2 - tail]}..{text[-tail:]}"


def _three_digits(value: float) -> str:
    magnitude = abs(value)
    return f"{value:.{0 if magnitude >= 99.95 else 1 if magnitude >= 9.995 else 2}f}"


def duration(nanoseconds: float) -> str:
    """Such as `238 ms`, `10.0 s` or `2 h 05 min`."""
    if nanoseconds < 0:
        return f"-{duration(-nanoseconds)}"
    seconds = round(nanoseconds / 1e9)
    if seconds >= 3600:
        return f"{seconds // 3600} h {seconds % 3600 // 60:02} min"
    if seconds >= 600:
        return f"{seconds // 60} min {seconds % 60:02} s"
    for unit, scale in (("s", 1e9), ("ms", 1e6), ("µs", 1e3)):
        if nanoseconds >= scale * 0.9995:
            return f"{_three_digits(nanoseconds / scale)} {unit}"
    return f"{nanoseconds:.0f} ns"


def size(count: float) -> str:
    """Bytes in decimal units, such as `115 KB`."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("KB", 1e3)):
        if abs(count) >= scale * 0.9995:
            return f"{_three_digits(count / scale)} {unit}"
    return f"{count:.0f} B"


def quantity(value: float, unit: str) -> str:
    """A value in a profile's unit."""
    if unit == "nanoseconds":
        return duration(value)
    if unit == "bytes":
        return size(value)
    return f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else _three_digits(value)


def percent(share: float) -> str:
    """Such as `52%` or `1.2%`. Never `0%` for a little, nor `100%` for nearly all."""
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.99 < share < 1:
        return f"{math.floor(share * 1000 + 1e-9) / 10:.1f}%"
    return f"{share:.1%}" if 0 < abs(share) < 0.0995 else f"{share:.0%}"


def wall_clock(unix_ns: int) -> str:
    """Such as `14:05:09 UTC`."""
    minutes, seconds = divmod(unix_ns // 10**9 % 86400, 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02} UTC"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Such as `1 sample` or `1,024 samples`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def alternatives(words: list[str]) -> str:
    """Such as `a, b or c`."""
    return " or ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def parse_duration(text: str) -> float:
    """The seconds in `30`, `30s`, `250ms`, `5m`, `1h` or `2d`."""
    match = _DURATION.fullmatch(text.strip())
    if not match or not math.isfinite(seconds := float(match[1]) * _SECONDS[match[2]]):
        raise ValueError(f"{text!r} is not a duration such as 30, 30s, 5m or 1h")
    return seconds
