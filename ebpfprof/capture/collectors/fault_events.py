"""The perf events that give page faults their stacks. They are on single threads."""

import contextlib
import os
from collections.abc import Iterable
from typing import NamedTuple

from ebpfprof.capture.kernel import perf
from ebpfprof.capture.kernel.bpf import BpfObject
from ebpfprof.capture.kernel.perf import Flag
from ebpfprof.capture.process import procfs
from ebpfprof.common.units import MILLISECOND, SECOND

SWITCH_PERIOD = 64
EVENTS_PER_THREAD = 3
_MANY_FAULTS_A_SECOND = 20_000
"""At this rate, open events cost the other threads a thousandth of a core."""
_REVIEW_NS = 200 * MILLISECOND
_SHORTEST_REVIEW_NS = 20 * MILLISECOND


class Counts(NamedTuple):
    faults: int
    switches: int


class FaultEvents:
    """Open until `close`. New threads inherit them and, with `children`, so do new processes."""

    def __init__(self, bpf: BpfObject, tids: Iterable[int], period: int, children: bool) -> None:
        self.tids, self.period, self.children = frozenset(tids), period, children
        self._faults: list[int] = []
        self._switches: list[int] = []
        self._counted = Counts(0, 0)
        flags = Flag.INHERIT if children else Flag.INHERIT | Flag.INHERIT_THREAD
        # Unlike the event for all faults, these fire once for each that the kernel counts.
        kinds = (
            (perf.MINOR_FAULTS, period, "sample_fault", self._faults),
            (perf.MAJOR_FAULTS, period, "sample_fault", self._faults),
            (perf.CONTEXT_SWITCHES, SWITCH_PERIOD, "count_switches", self._switches),
        )
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            for tid in self.tids:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    for counter, every, program, fds in kinds:
                        how = {"tid": tid, "cpu": perf.EVERY_CPU, "period": every}
                        fds.append(perf.open_event(perf.SOFTWARE, counter, flags=flags, **how))
                        perf.attach(fds[-1], bpf.programs[program])
            undo.pop_all()

    def take_counts(self) -> Counts:
        """The counts since the last call. Reading them interrupts the running threads."""
        before = self._counted
        faults, switches = sum(map(perf.count, self._faults)), sum(map(perf.count, self._switches))
        self._counted = Counts(faults, switches)
        return Counts(faults - before.faults, switches - before.switches)

    def enable(self, on: bool) -> None:
        for fd in self._faults + self._switches:
            perf.enable(fd, on)

    def close(self) -> None:
        for fds in self._faults, self._switches:
            while fds:
                os.close(fds.pop())


class HostFaults:
    """Counts the faults of other threads, which any open fault event makes 3% slower."""

    def __init__(self) -> None:
        self.busy = False
        """Whether threads without events took many faults when that was last seen."""
        self._since = self._host_faults = 0

    def start(self, now: int) -> None:
        self._since, self._host_faults = now, procfs.host_faults()

    def discount(self, faults: int) -> None:
        """Leaves out faults that were taken by threads with events."""
        self._host_faults += faults

    def is_due(self, now: int) -> bool:
        return now - self._since > _REVIEW_NS

    def review(self, now: int) -> None:
        if (elapsed := now - self._since) > _SHORTEST_REVIEW_NS:
            before = self._host_faults
            self.start(now)
            self.busy = (self._host_faults - before) * SECOND > _MANY_FAULTS_A_SECOND * elapsed


class DutyCycle:
    """The share of recent time in which the events were open and took stacks."""

    _MEMORY = 0.7
    """What is left of the earlier windows after one more."""
    _MOST_SCALE = 64
    _LONGEST_NS = 300 * MILLISECOND
    """A longer window says nothing of those to come."""

    def __init__(self) -> None:
        self._closed_at: int | None = None
        self._open_ns = self._stalled_ns = self._closed_ns = self._windows = 0.0

    @property
    def scale(self) -> float:
        """How many faults there were for each in a window, if they come evenly."""
        sampled = max(self._open_ns - self._stalled_ns, 1)
        return min(max(1, (self._open_ns + self._closed_ns) / sampled), self._MOST_SCALE)

    @property
    def usual_window_ns(self) -> int:
        return round(self._open_ns / self._windows) if self._windows else 0

    def open(self, now: int) -> None:
        if self._closed_at is not None:
            self._closed_ns += min(now - self._closed_at, SECOND)

    def stalled(self, nanoseconds: int) -> None:
        """The fuse had blown, so no stacks were taken for this long."""
        self._stalled_ns += max(0, nanoseconds) / self._MEMORY

    def close(self, now: int, window_ns: int) -> None:
        self._closed_at, self._windows = now, self._MEMORY * self._windows + 1
        self._open_ns = self._MEMORY * self._open_ns + min(window_ns, self._LONGEST_NS)
        self._stalled_ns *= self._MEMORY
        self._closed_ns *= self._MEMORY
