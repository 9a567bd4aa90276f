"""Which files must have no probe because a process that maps them is being traced.

The kernel takes any trap at a probe's place in a file for the probe's, in every process that has
ever been probed. A debugger's breakpoint there would never stop the program, even if the probe
were a sibling's. And a debugger that read our breakpoint would later put it back, for good.
"""

import time
from collections.abc import Callable, Iterable

from ebpfprof.capture.probes.probe import Probe
from ebpfprof.capture.process import procfs
from ebpfprof.capture.process.binaries import Binary
from ebpfprof.capture.process.images import Image
from ebpfprof.common.units import MILLISECOND

_FRESH_NS = 200 * MILLISECOND


class Tracers:
    """Only the arming thread uses it."""

    def __init__(self, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._looked_at: dict[int, int] = {}
        self._traced: dict[int, set[Binary]] = {}

    def is_traced(self, image: Image) -> bool:
        """Asks the kernel unless it has just done so."""
        pid, now = image.pid, time.monotonic_ns()
        if now - self._looked_at.get(pid, 0) > _FRESH_NS:
            self._looked_at[pid], was_traced = now, pid in self._traced
            if "\nTracerPid:\t0\n" in (status := procfs.read(image.any_thread, "status")):
                self._traced.pop(pid, None)
            elif status:
                self._traced[pid] = {*image.space.binaries, *image.expected}
            if was_traced != (pid in self._traced):
                self._changed()
        return pid in self._traced

    def suspect(self, pid: int) -> None:
        """A tracer may just have attached."""
        if self._looked_at.pop(pid, None) and pid not in self._traced:
            self._changed()

    def forbid(self, probes: Iterable[Probe]) -> bool:
        return any(probe.binary in mapped for mapped in self._traced.values() for probe in probes)

    def forget(self, pid: int) -> None:
        self._looked_at.pop(pid, None)
        if self._traced.pop(pid, None) is not None:
            self._changed()
