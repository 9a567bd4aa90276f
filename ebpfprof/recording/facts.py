"""What the views take for granted of a fact. Unlike a block, it is stored without a checksum."""

from collections.abc import Container
from typing import Any

import msgspec

from ebpfprof.recording.erlang import ErlangUsage
from ebpfprof.recording.gc import GcSummary


class _Runtime(msgspec.Struct):
    pid: int
    process: int
    runtime: str
    title: str
    version: Any
    problems: dict[str, str]


class _CallRow(msgspec.Struct):
    function: str
    module: str
    thread: int
    calls: int
    timed: int
    cut: int
    nanoseconds: int
    longest: int
    bytes: int


class _Calls(msgspec.Struct):
    process: int
    rows: list[_CallRow]


class _PoolRow(msgspec.Struct):
    allocator: str
    name: str | None
    address: int
    sized: bool
    allocs: int
    frees: int
    resets: int
    bytes: int
    live: int
    live_bytes: int
    untracked: int


class _Pools(msgspec.Struct):
    process: int
    unbroken: bool
    pools: list[_PoolRow]


_OF_A_PROCESS: dict[str, type[_Runtime | GcSummary | ErlangUsage | _Calls | _Pools]] = {
    "runtime": _Runtime,
    "gc": GcSummary,
    "erlang": ErlangUsage,
    "calls": _Calls,
    "pools": _Pools,
}
_OVERFLOWS = {"calls": "calls", "pools": "allocs"}
"""Under the key `other` these kinds have one count, of what found no room in their tables."""


def is_sound(kind: str, key: str, value: dict[str, Any], processes: Container[int]) -> bool:
    """The kinds that are not listed here are checked where they are read."""
    if key == "other" and kind in _OVERFLOWS:
        return isinstance(value.get(_OVERFLOWS[kind]), int)
    if kind == "gap":
        return all(isinstance(value.get(edge), int) for edge in ("start_ns", "end_ns"))
    if kind not in _OF_A_PROCESS:
        return True
    try:
        return msgspec.convert(value, _OF_A_PROCESS[kind]).process in processes
    except msgspec.ValidationError:
        return False
