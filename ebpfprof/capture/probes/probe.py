"""What a collector asks of the probe layer, and the events that it gets back."""

import enum

import msgspec

from ebpfprof.capture.process.binaries import Binary
from ebpfprof.capture.process.images import Image
from ebpfprof.common.units import MILLISECOND
from ebpfprof.worker.jobs.sites import Site


class Stay(enum.Enum):
    """How long a probe is armed, when staying armed would exceed the budget."""

    WINDOW = enum.auto()
    LINGER = enum.auto()
    """Also for `Pacing.linger_ns` after each window, and while BPF holds the window."""
    ALWAYS = enum.auto()


# Each window looks every probe up, on a thread that may have displaced the target.
class Probe(msgspec.Struct, frozen=True, cache_hash=True):
    program: str
    binary: Binary
    site: Site
    tag: int = 0
    """Given to the program as `hit.tag`."""
    returning: bool = False
    stay: Stay = Stay.WINDOW
    rare: bool = False
    """Most programs seldom hit it. It is set before the others, and stays until it is hit."""


class Pacing(msgspec.Struct, frozen=True):
    start_armed: bool = False
    """Stay armed until that proves too costly, rather than start with windows."""
    linger_ns: int = 0
    sparse: bool = False
    """Hits are too rare to hold the target up, even if a window is closed late."""
    budgeted: bool = True
    delay_ns: int = 5 * MILLISECOND
    """What one window may take from each of the target's threads."""
    spares_tail: bool = False
    """Spend less where hits come so densely that they hold up whatever the target is doing."""

    @property
    def first_window_ns(self) -> int:
        """What the first window may cost."""
        return self.delay_ns // 2


class Window(msgspec.Struct, frozen=True):
    """Programs saw PHASE_OPEN from `start` to `end`, and PHASE_LINGER until `lingered`."""

    image: Image
    number: int
    since: int
    """The end of the window before it."""
    start: int
    end: int
    lingered: int
    hits: int
    cost_ns: int
    continuous: bool
    """A slice of a time in which the probes stayed armed."""
    ongoing: bool = False
    """The probes are still armed, so another slice with this number follows."""
    amid_burst: bool = False
    """The probes had stayed armed, and left because the hits had become dense."""

    @property
    def scale(self) -> float:
        """The factor from what the window saw to the whole time that it stands for."""
        return (self.end - self.since) / max(1, self.end - self.start)

    @property
    def distortion(self) -> float:
        """The share of the window that the target spent in probes."""
        return min(1.0, self.cost_ns / max(1, self.end - self.start))


class Gap(msgspec.Struct, frozen=True):
    """The time since the last window. The next one, if it ever comes, will stand for it."""

    image: Image
    since: int
    end: int


class PauseReason(enum.Enum):
    """Why probes are out for a while. The value is for the user."""

    TRACED = (
        "Process {pid} was traced by a debugger or the like. Probes would swallow its breakpoints, "
        "so they stood back meanwhile, in every target that maps the same files. Allocations, "
        "collections, locks and calls of that time were not observed."
    )
    QUOTA = (
        "The profiler has a CPU quota, so it opened only windows that it could surely close in "
        "time, and the probes saw less. Give it a whole core, or no limit."
    )


class HitCosts(msgspec.Struct, frozen=True):
    """Nanoseconds that a probe with an empty program takes from the target."""

    emulated: int = 1_000
    stepped: int = 15_000
    returning: int = 500
    """On top of the trap at the function's entry."""


class CannotProbe(Exception):
    """The message says why, as a clause."""
