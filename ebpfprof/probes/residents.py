"""Probes that are never hit cost nothing to keep and much to cycle, so they stay in place."""

import time
from collections.abc import Iterable

from ebpfprof.probes.probe import Probe, Stay
from ebpfprof.probes.programs import ProbePrograms

_WINDOWS_TO_JUDGE = 2
_JUST_NOW_NS = 2 * 10**6


class Residents:
    def __init__(self, programs: ProbePrograms) -> None:
        self._programs = programs
        self._quiet: set[Probe] = set()
        self._windows = 0

    def holds(self, probes: Iterable[Probe]) -> bool:
        return all(probe.stay is Stay.ALWAYS or probe in self._quiet for probe in probes)

    def split(self, probes: Iterable[Probe]) -> tuple[list[Probe], list[Probe]]:
        """Into those that stay and those that are cycled."""
        resident: list[Probe] = []
        cycled: list[Probe] = []
        for probe in probes:
            (resident if self.holds([probe]) else cycled).append(probe)
        return resident, cycled

    def review(self, probes: Iterable[Probe]) -> None:
        """Call it after each window. It judges once, so an evicted probe does not come back."""
        self._windows += 1
        if self._windows == _WINDOWS_TO_JUDGE:
            probes = list(probes)
            hit = {(p.binary, p.site.offset) for p in probes if self._programs.last_hit(p)}
            self._quiet = {p for p in probes if (p.binary, p.site.offset) not in hit}

    def evict_busy(self) -> bool:
        """Has those cycled that were hit last. False if there are none."""
        times = {probe: self._programs.last_hit(probe) for probe in self._quiet}
        latest = min(max(times.values(), default=0), time.monotonic_ns())
        busy = {
            (p.binary, p.site.offset)
            for p, at in times.items()
            if at and at > latest - _JUST_NOW_NS
        }
        self._quiet = {p for p in self._quiet if (p.binary, p.site.offset) not in busy}
        return bool(busy)
