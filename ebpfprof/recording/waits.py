"""The fact that holds a process's longest waits."""

import msgspec

from ebpfprof.recording.facts import Fact

GIL, GVL = "[GIL]", "[GVL]"
"""The frames that stand for a wait for CPython's and for Ruby's global lock."""
GLOBAL_LOCKS = {GIL: "the GIL", GVL: "the GVL"}


class LongWait(msgspec.Struct, frozen=True):
    thread: int
    for_lock: bool
    start_ns: int
    end_ns: int | None = None
    killed: bool = False
    """It ended only because its process did."""

    def length_ns(self, now_ns: int) -> int:
        return (now_ns if self.end_ns is None else self.end_ns) - self.start_ns


class Waits(Fact):
    kind = "waits"
    process: int
    ended: list[LongWait] = msgspec.field(default_factory=list)
    """The longest for a lock, and the longest for anything else, killed and not."""
    ongoing: list[LongWait] = msgspec.field(default_factory=list)
    """The same of those that had not ended at the last look."""
    longest_queued: dict[int, int] = msgspec.field(default_factory=dict)
    """By thread: the longest that it has waited for a CPU."""
