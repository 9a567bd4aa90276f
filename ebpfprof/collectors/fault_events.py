"""The perf events that give page faults their stacks. Only the threads that have them pay."""

import contextlib
import os
from collections.abc import Iterable
from typing import NamedTuple

from ebpfprof.kernel import perf
from ebpfprof.kernel.bpf import BpfObject
from ebpfprof.kernel.perf import Flag

SWITCH_PERIOD = 64
EVENTS_PER_THREAD = 3


class Counts(NamedTuple):
    faults: int
    switches: int


class FaultEvents:
    """They are open from now until `close`. New threads inherit them; with `children`, so do
    new processes."""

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
        """Since the last call. That interrupts the threads that are running."""
        before = self._counted
        self._counted = Counts(*(sum(map(perf.count, fds)) for fds in self._fds))
        return Counts(*(now - then for now, then in zip(self._counted, before, strict=True)))

    def close(self) -> None:
        for fds in self._fds:
            while fds:
                os.close(fds.pop())

    @property
    def _fds(self) -> tuple[list[int], list[int]]:
        return self._faults, self._switches
