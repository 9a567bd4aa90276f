"""Export formats. Each is a module here with `write`, which is imported when it is asked for."""

import importlib
from collections.abc import Callable
from typing import BinaryIO

from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection

Writer = Callable[[Recording, Selection, BinaryIO], None]

EXTENSIONS = {
    "folded": (".folded", ".collapsed", ".txt"),
    "html": (".html", ".htm"),
    "pprof": (".pb.gz", ".pprof", ".pprof.gz", ".prof"),
    "speedscope": (".speedscope.json", ".speedscope", ".json"),
    "svg": (".svg",),
}
BINARY = {"pprof"}
"""The formats that would garble a terminal."""


def load(name: str) -> Writer:
    write: Writer = importlib.import_module(f"{__name__}.{name}").write
    return write


def name_for_file(file_name: str) -> str | None:
    """The format that a file's extension stands for."""
    return next((n for n, ends in EXTENSIONS.items() if file_name.lower().endswith(ends)), None)
