"""Facts: what a recording holds besides stacks and time series, such as a table or a notice.

To declare one, subclass `Fact` in any package and give it a `kind`. The root process emits
`fact.record(key)`, and `Recording.facts(TheType)` reads it back. Recordings of every release must
open, so a field that is added needs a default.
"""

from collections.abc import Container
from typing import ClassVar

import msgspec

from ebpfprof.recording.model import FactRecord

FACT_TYPES: dict[tuple[str, str | None], type["Fact"]] = {}
"""Every declared type, by its `kind` and `fixed_key`."""


class Fact(msgspec.Struct):
    kind: ClassVar[str]
    fixed_key: ClassVar[str | None] = None
    """Set by a type that shares its kind with another: it is stored under this one key."""

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            FACT_TYPES[cls.kind, cls.fixed_key] = cls

    def record(self, *key: int | str, stack_keys: list[int] | None = None) -> FactRecord:
        """The record to emit. It replaces an earlier fact of the same kind and key."""
        stored_key = self.fixed_key or ".".join(map(str, key))
        return FactRecord(self.kind, stored_key, msgspec.json.encode(self), stack_keys)

    def is_valid(self, processes: Container[int], stack_count: int) -> bool:
        """Whether all that it refers to exists. Unlike a block, a fact has no checksum."""
        return not hasattr(self, "process") or self.process in processes


class Notice(Fact):
    """A message for the user, shown in the report and on the dashboard."""

    kind = "notice"
    text: str


class Gap(Fact):
    """A time whose events were dropped because the store could not be written."""

    kind = "gap"
    start_ns: int
    end_ns: int


class Birth(Fact):
    """Tells a process from a later one that has the same PID."""

    kind = "birth"
    process: int
    born: str
    """The boot id and the process's start time."""


class SwitchHistory(Fact):
    """When a daemon turned one collector on or off for one process."""

    kind = "switch"
    process: int
    collector: str
    changes: list[tuple[int, bool]]
    """Each is a time, and whether the collector was on from then."""


class DetectedRuntime(Fact):
    kind = "runtime"
    pid: int
    process: int
    runtime: str
    title: str
    version: str | None
    problems: dict[str, str]
    """Why `frames` or `gc` could not be observed."""


class CallCounts(msgspec.Struct):
    """The calls of one function in one thread. Thread 0 stands for several."""

    thread: int
    function: str
    module: str
    calls: int
    timed: int
    """The calls whose return was seen. Times and bytes cover only these."""
    cut: int
    """The calls that ended in a tail call that could not be followed."""
    nanoseconds: int
    longest: int
    bytes: int | None

    def plus(self, other: "CallCounts") -> "CallCounts":
        return msgspec.structs.replace(
            self,
            calls=self.calls + other.calls,
            timed=self.timed + other.timed,
            cut=self.cut + other.cut,
            nanoseconds=self.nanoseconds + other.nanoseconds,
            longest=max(self.longest, other.longest),
            bytes=None if self.bytes is None or other.bytes is None else self.bytes + other.bytes,
        )


class ProcessCalls(Fact):
    kind = "calls"
    process: int
    rows: list[CallCounts]


class OtherCalls(Fact):
    """The calls that found no room in the BPF map."""

    kind, fixed_key = "calls", "other"
    calls: int


class PoolCounts(msgspec.Struct):
    allocator: str
    name: str | None
    address: int
    sized: bool
    """Whether the sizes of its objects are known."""
    allocs: int
    frees: int
    bytes: int
    resets: int
    untracked: int
    """The allocations whose addresses are not known."""
    live: int
    live_bytes: int
    unsized: int = 0


class ProcessPools(Fact):
    kind = "pools"
    process: int
    unbroken: bool
    """No call has been missed since the probes were first armed."""
    pools: list[PoolCounts]


class OtherPoolAllocs(Fact):
    """The allocations whose pools found no room in the BPF map."""

    kind, fixed_key = "pools", "other"
    allocs: int
