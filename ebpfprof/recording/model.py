"""The records that collectors emit and a recording stores.

Times are nanoseconds since the start of the run. Ids start at 1 and are never reused in a run.
A record refers only to records sent before it. `Module`, `Process`, `Thread`, `Names` and
`FactRecord` may be sent again, and then replace what was sent before.
"""

from enum import IntEnum, StrEnum
from typing import Any

import msgspec

from ebpfprof.common.arrays import I64, U8, U32, U64
from ebpfprof.common.collectors import COLLECTORS
from ebpfprof.common.symbols import NameSource, Symbol

PROFILES = {profile.name: profile for spec in COLLECTORS for profile in spec.profiles}
"""The profiles that views draw."""
LEFT_PROFILES = {
    "inuse_space": "left_space",
    "inuse_objects": "left_objects",
    "held_space": "held_left",
}
"""For each level, the profile of what was taken out of it unfreed, when its watching ended."""


class UnwindStatus(IntEnum):
    """How a stack walk ended. The values are stored, and equal `enum unwind_status` in BPF."""

    COMPLETE = 0
    TOO_DEEP = 1
    NO_UNWIND_INFO = 2
    UNSUPPORTED_RULE = 3
    UNKNOWN_REGISTER = 4
    UNREADABLE_STACK = 5
    UNKNOWN_MAPPING = 6
    TABLE_NOT_READY = 7
    MAPPING_CHANGED = 8
    BAD_FRAME_POINTER = 9
    COMPAT_PROCESS = 10
    RUNTIME_ERROR = 11
    BAD_RETURN_ADDRESS = 12


class Unmeasured(IntEnum):
    """Stack keys that need no `Stacks` record: `[lost]`, `[skipped]` and `[other]`."""

    LOST = 1
    SKIPPED = 2
    OTHER = 3


class ModuleKind(StrEnum):
    NATIVE = "native"
    KERNEL = "kernel"
    MANAGED = "managed"
    """Interpreted or JIT-compiled code. A frame's address means something to its runtime alone."""
    INTERPRETER = "interpreter"
    """Native code of an interpreter, which folds away in stacks that have managed frames."""


class _Record(msgspec.Struct, tag=True, frozen=True):
    pass


class Host(msgspec.Struct, frozen=True, omit_defaults=True):
    hostname: str = ""
    kernel: str = ""
    cpus: int = 0
    ebpfprof: str = ""
    """The version that made the recording."""


RunSettings = dict[str, Any]
"""By flag, such as `hz` or `max_overhead`. The keys are open, since collectors declare flags."""


class Run(_Record, frozen=True):
    """The first record. Sent again if a profile is added."""

    started_unix_ns: int
    command: str
    """`attach`, `run`, `system`..."""
    profiles: list[str]
    """The profiles that are collected, even if they stay empty."""
    settings: RunSettings
    host: Host


class Module(_Record, frozen=True):
    id: int
    kind: ModuleKind
    name: str
    path: str = ""
    """As the target saw it."""
    build_id: str = ""
    debug_link: str = ""
    debug_link_crc: int = 0
    problem: str | None = None
    """Why the file could not be read, if so."""


class Process(_Record, frozen=True):
    """One program image: an exec starts a new `Process` with the same pid."""

    id: int
    pid: int
    name: str
    start_ns: int
    end_ns: int | None = None
    labels: dict[str, str] = {}


class Thread(_Record, frozen=True):
    id: int
    process: int
    tid: int
    name: str


class Frames(_Record, frozen=True):
    """New frames. A caller's address lies in its call instruction: the return address minus 1."""

    ids: U32
    modules: U32
    addresses: U64
    """ELF addresses in native modules."""


class Names(_Record, frozen=True):
    """Names for frames of one module. They follow their `Frames` by a moment, or never come."""

    module: int
    source: NameSource
    frames: U32
    symbols: list[list[Symbol]]
    """For each frame: the function, then the functions inlined into it, outermost first."""


class Stacks(_Record, frozen=True):
    """New stacks. A key may come again, and several keys may stand for the same frames."""

    keys: U64
    endings: U8
    depths: U32
    frames: U32
    """Frame ids of all the stacks in a row, each stack leaf first."""


class Events(_Record, frozen=True):
    """Weighted stacks of one profile, not always in order, and at times seconds late."""

    profile: str
    times: I64
    threads: U32
    stacks: U64
    weights: I64


class Armed(_Record, frozen=True):
    """A probe was live for `armed_ns` of an interval. Process 0 stands for every target."""

    probe: str
    process: int
    start_ns: int
    end_ns: int
    armed_ns: int


class Readings(_Record, frozen=True):
    """Points of time series, such as `rss_bytes`. Process 0 stands for the profiler itself."""

    time_ns: int
    process: int
    values: dict[str, float]


class FactRecord(_Record, frozen=True):
    """An encoded `facts.Fact`, as `Fact.record` makes it."""

    kind: str
    key: str
    document: bytes
    stack_keys: list[int] | None = None
    """The store turns these into nodes of its stack tree, and puts them in the field `stacks`."""


class Progress(_Record, frozen=True):
    """Sent every second, and last: the run has lasted this long. The store commits here."""

    time_ns: int
    finished: bool = False


class Resume(msgspec.Struct, frozen=True):
    """From the store: where the clock and the ids of a run go on from the runs before it."""

    time_ns: int = 0
    last_process: int = 0
    last_thread: int = 0
    origin_unix_ns: int | None = None
    """When the store's clock showed 0."""

    def at(self, unix_ns: int) -> "Resume":
        """For a run that starts then. The store's clock never goes back, as the host's may."""
        if self.origin_unix_ns is None:
            return self
        time_ns = max(self.time_ns, unix_ns - self.origin_unix_ns)
        return msgspec.structs.replace(self, time_ns=time_ns)


class Switch(msgspec.Struct, frozen=True):
    """From the server: the user turns a collector on or off for one process."""

    process: int
    pid: int
    collector: str
    on: bool


Document = Module | Process | Thread
"""The records that are stored by their id."""
Bulk = Frames | Names | Stacks | Events
"""The records that are stored in compressed blocks."""
Record = Run | Document | Bulk | Armed | Readings | FactRecord | Progress
