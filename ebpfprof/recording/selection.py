"""Which part of a recording a view shows, and how finely."""

from typing import NamedTuple

from ebpfprof.common.collector_spec import Profile
from ebpfprof.common.collectors import COLLECTORS
from ebpfprof.recording.model import Process, Thread

_DECLARED = {each.name: each for spec in COLLECTORS for each in (*spec.profiles, *spec.auxiliary)}


class Selection(NamedTuple):
    profile: str = "cpu"
    pids: tuple[int, ...] = ()
    threads: tuple[str, ...] = ()
    """Each is a thread's id or its name."""
    start_ns: int | None = None
    """Means nothing to a level profile, whose value is the one at `end_ns`."""
    end_ns: int | None = None
    lines: bool = False
    """Whether the lines of a function are told apart."""
    interpreter_frames: bool = False

    @property
    def kind(self) -> Profile:
        return profile_named(self.profile)

    def admits(self, process: Process, thread: Thread) -> bool:
        return (not self.pids or process.pid in self.pids) and (
            not self.threads or thread.name in self.threads or str(thread.tid) in self.threads
        )


def profile_named(name: str) -> Profile:
    """A profile that a later release added is shown as a plain count."""
    return _DECLARED.get(name) or Profile(name, "count", name)
