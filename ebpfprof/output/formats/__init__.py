"""Export formats. Each is one module here that defines `FORMAT`, and is named after it."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection


class Format(NamedTuple):
    extensions: tuple[str, ...]
    binary: bool
    """Whether it would garble a terminal."""
    write: Callable[[Recording, Selection, BinaryIO], None]


def names() -> list[str]:
    return sorted(m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_"))


def load(name: str) -> Format:
    found: Format = importlib.import_module(f"{__name__}.{name}").FORMAT
    return found


def name_for_file(file_name: str) -> str | None:
    """The format that a file's extension stands for."""
    # A format named in the extension is tried first, to spare importing the others.
    for name in sorted(names(), key=lambda name: not file_name.endswith(name)):
        if file_name.lower().endswith(load(name).extensions):
            return name
    return None
