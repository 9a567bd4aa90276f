"""The fact that holds a process's longest waits."""

import msgspec

WAITS = "waits"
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


class Waits(msgspec.Struct):
    process: int
    ended: list[LongWait] = []
    """The longest for a lock, and the longest for anything else, killed and not."""
    ongoing: list[LongWait] = []
    """The same of those that had not ended at the last look."""
    longest_queued: dict[int, int] = {}
    """By thread: the longest that it has waited for a CPU."""
