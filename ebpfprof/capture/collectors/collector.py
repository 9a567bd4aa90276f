"""The base class of the collectors."""

import select
from typing import ClassVar

from ebpfprof.capture.context import Context
from ebpfprof.capture.process.images import Image


class Collector:
    """One kind of probe. All methods run on the main loop and must not block it.

    Times are `time.monotonic_ns()`. An exception after `start` removes this collector alone.
    """

    name: ClassVar[str]
    searches_binaries: ClassVar[bool] = False
    """If so, it is told of the first processes only after their unwind tables are loaded."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._epoll = select.epoll()

    def watch(self, fd: int) -> None:
        """Has `poll` called while the descriptor is readable."""
        self._epoll.register(fd, select.EPOLLIN)

    def fileno(self) -> int:
        return self._epoll.fileno()

    @property
    def prepared(self) -> bool:
        """Sampling waits a few seconds for this, and the `Profiling` line up to a minute."""
        return True

    @property
    def needs_fast_poll(self) -> bool:
        """Whether to `poll` four times a second. One wake-up costs more than 100 samples."""
        return False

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
