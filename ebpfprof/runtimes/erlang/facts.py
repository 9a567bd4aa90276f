"""What a recording holds about a BEAM's processes and functions: facts of kind `erlang`."""

import msgspec

from ebpfprof.recording.facts import Fact


class Usage(msgspec.Struct, frozen=True, omit_defaults=True):
    """What an Erlang process or a function allocated while the probes were armed."""

    name: str
    words: int
    collections: int
    pause_ns: int
    binary_bytes: int
    erlang_pid: str | None = None
    peak_heap_bytes: int | None = None


class ErlangUsage(Fact):
    kind = "erlang"
    pid: int
    process: int
    processes: list[Usage]
    functions: list[Usage]
