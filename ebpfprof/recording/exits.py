"""How a process ended."""

from ebpfprof.recording.facts import Fact


class ProcessExit(Fact):
    kind = "exit"
    process: int
    name: str
    time_ns: int
    status: int | None
    signal: int | None
    oom_killed: bool
    peak_rss_bytes: int | None
