"""Gives each program that a process runs its part of the process's windows."""

from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from ebpfprof.capture.probes.probe import Window
from ebpfprof.capture.process.images import Image


class WindowSplitter:
    """`became` is for the main thread, the rest for the arming thread."""

    def __init__(self, image: Image, report: Callable[[Window], None]) -> None:
        self._images, self._report = deque([image]), report
        self._held: deque[Window] = deque()

    def became(self, image: Image) -> None:
        self._images.append(image)

    def add(self, window: Window) -> None:
        self._held.append(window)
        # A command can use up its first window before the main thread has read its exec record.
        if self._images[-1].name:
            self.flush()

    def flush(self) -> None:
        while self._held:
            self._divide(self._held.popleft())

    def _divide(self, window: Window) -> None:
        images = self._images
        while len(images) > 1 and (split := images[1].start) < window.end:
            earlier = images.popleft()
            if split > window.start:
                part = replace(window, image=earlier, end=split, lingered=split, hits=0, cost_ns=0)
                self._report(replace(part, amid_burst=False))
            window = replace(window, since=max(window.since, split), start=max(window.start, split))
        if (exited := images[0].end) is not None and window.start < exited < window.end:
            window = replace(window, end=exited)
        self._report(replace(window, image=images[0]))
