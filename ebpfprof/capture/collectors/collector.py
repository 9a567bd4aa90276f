"""The base class of the collectors."""

from typing import ClassVar

from ebpfprof.capture.context import Context
from ebpfprof.capture.process.images import Image


class Collector:
    """One kind of probe. All methods run on the main loop and must not block it.

    Times are `time.monotonic_ns()`. An exception after `start` removes this collector alone.
    """

    name: ClassVar[str]
    searches_binaries: ClassVar[bool] = False
    """Then it hears of the first images only once their unwind tables are loaded."""

    def __init__(self, context: Context) -> None:
        self.context = context

    @property
    def prepared(self) -> bool:
        """Sampling waits a few seconds for all collectors, and the `Profiling` line a minute."""
        return True

    @property
    def needs_fast_poll(self) -> bool:
        """It needs `poll` four times a second. Each wake-up costs more than 100 samples do."""
        return False

    @property
    def fds(self) -> list[int]:
        """Descriptors that call for `poll`. Asked once, before `start`."""
        return []

    def image_changed(self, image: Image) -> None:
        """A target began, ended, or changed a mapping or a name. Also called before `start`."""

    def start(self) -> None:
        """Makes the probes live."""

    def poll(self, now: int) -> None:
        """Called whenever the loop wakes."""

    def tick(self, now: int) -> None:
        """Called once a second, and once after `stop`."""

    def ended_too_soon(self) -> None:
        """The run is over before the targets' binaries were searched."""

    def stop(self) -> None:
        """Removes every probe. May be called twice, and without `start`."""
