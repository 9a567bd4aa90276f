"""Probes that are never hit cost nothing to keep and much to cycle, so they stay in place."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from ebpfprof.probes.attachment import Alike, sort_alike
from ebpfprof.probes.probe import Probe, Stay
from ebpfprof.probes.programs import ProbePrograms

_WINDOWS_TO_JUDGE = 2
_JUST_NOW_NS = 2 * 10**6


class Arrangement(NamedTuple):
    resident: list[Alike]
    cycled: list[Alike]
    """Those that linger come first, so that nothing is seen without what ends it."""


class Residents:
    def __init__(self, programs: ProbePrograms) -> None:
        self._programs = programs
        self._quiet: set[Probe] = set()
        self._windows = 0
        self._arranged: dict[tuple[Probe, ...], Arrangement] = {}

    def holds(self, probes: Iterable[Probe]) -> bool:
        return all(probe.stay is Stay.ALWAYS or probe in self._quiet for probe in probes)

    def arrange(self, probes: tuple[Probe, ...]) -> Arrangement:
        if (known := self._arranged.get(probes)) is None:
            resident = [probe for probe in probes if self.holds([probe])]
            cycled = [probe for probe in probes if not self.holds([probe])]
            cycled.sort(key=lambda probe: (probe.stay is not Stay.LINGER, not probe.returning))
            known = Arrangement(sort_alike(resident), sort_alike(cycled))
            self._arranged = {probes: known}
        return known

    def review(self, probes: Iterable[Probe]) -> None:
        """Call it after each window. It judges once, so an evicted probe does not come back."""
        self._windows += 1
        if self._windows == _WINDOWS_TO_JUDGE:
            probes = list(probes)
            hit = {(p.binary, p.site.offset) for p in probes if self._programs.last_hit(p)}
            self._quiet = {p for p in probes if (p.binary, p.site.offset) not in hit}
            self._arranged = {}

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
        self._arranged = {}
        return bool(busy)
