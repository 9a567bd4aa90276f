"""Since when each runtime's probes have been in a process without a break.

A window's start will not do: exec or dlopen can bring a runtime into a window that is already open.
"""

import time
from collections.abc import Iterable

from ebpfprof.capture.probes.probe import Window
from ebpfprof.capture.process.binaries import Binary


class ArmedSince:
    """For one process."""

    def __init__(self) -> None:
        self._chosen_at: dict[Binary, int] = {}
        self._latest: set[Binary] = set()
        self._window: int | None = None
        self._opened_at = 0

    def choose(self, binaries: Iterable[Binary]) -> None:
        """Binaries that are no longer chosen keep their probes until the window ends."""
        self._latest = set(binaries)
        self._chosen_at = dict.fromkeys(self._latest, time.monotonic_ns()) | self._chosen_at

    def add(self, window: Window) -> None:
        if window.number != self._window:
            if self._window is not None:
                self._chosen_at = {binary: self._chosen_at[binary] for binary in self._latest}
            self._window, self._opened_at = window.number, window.start

    def since(self, binary: Binary) -> int | None:
        chosen_at = self._chosen_at.get(binary)
        return chosen_at and max(chosen_at, self._opened_at)
