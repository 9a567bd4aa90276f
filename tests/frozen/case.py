"""A frozen process, and its file. Everything is kept by name, and nothing in a BPF layout."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import zstandard

from ebpfprof.common.symbols import Symbol

CASES = Path(__file__).parent / "cases"
SUFFIX = ".frozen"


class Call(NamedTuple):
    """A frame of a program's own backtrace. One without a line is native."""

    function: str
    file: str | None = None
    line: int | None = None


class Thread(msgspec.Struct):
    registers: dict[str, int]
    thread_pointer: int
    main_stack_top: int
    """0 unless it is the first thread."""
    calls: list[Call]
    """What the program says of its stack, leaf first."""
    return_addresses: list[int]
    """Of all its native frames, leaf first: from elfutils, which starts with the pc."""


class Row(msgspec.Struct):
    """Of an unwind table. It holds up to the next row."""

    address: int
    rule: dict[str, int]


class File(msgspec.Struct):
    """What the worker has said of a binary, which stands in for the binary."""

    name: str
    replies: dict[str, Any] = {}
    """By the name of the job."""
    rows: list[Row] = []
    symbols: dict[int, list[Symbol]] = {}


class Code(msgspec.Struct):
    """An executable mapping."""

    start: int
    end: int
    offset: int
    file: str | None


class Case(msgspec.Struct):
    threads: list[Thread]
    code: list[Code]
    files: dict[str, File] = {}
    pages: dict[int, bytes] = {}
    """By address. Each runs on into the next page, and is empty if it could not be read."""
    runtime: str | None = None
    """With its version, as the program gave it."""


def load(path: Path) -> Case:
    return msgspec.msgpack.decode(zstandard.decompress(path.read_bytes()), type=Case)


def save(case: Case, path: Path) -> None:
    path.write_bytes(zstandard.compress(msgspec.msgpack.encode(case), 19))
