"""The fact that holds a process's longest waits."""

import msgspec

from ebpfprof.common.runtimes import all_runtimes
from ebpfprof.recording.facts import Fact

GLOBAL_LOCKS = {
    runtime.lock_frame: f"the {runtime.global_lock}"
    for runtime in all_runtimes().values()
    if runtime.global_lock
}
"""For each frame that stands for a wait for a global lock, the lock's name in a sentence."""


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
    """The same for the waits that had not ended at the last poll."""
    longest_queued: dict[int, int] = msgspec.field(default_factory=dict)
    """By thread: the longest that it has waited for a CPU."""
