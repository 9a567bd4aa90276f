"""Probes that are never hit cost nothing to keep and much to cycle, so they stay in place.

The kernel takes the target's mmap lock for each breakpoint. A thread that traps meanwhile is next
given that lock, and holds it until it gets a CPU. So on a saturated host each change takes a
scheduler tick once a busy probe is set: those go in last, and as few as possible change with them.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from ebpfprof.capture.probes.attachment import Batch, into_batches
from ebpfprof.capture.probes.probe import Probe, Stay
from ebpfprof.capture.probes.programs import ProbePrograms

_WINDOWS_TO_JUDGE = 2
_HITS_TO_JUDGE = 500
_WORTH_TRYING = range(5, 65)
_JUST_NOW_NS = 2 * 10**6


class Arrangement(NamedTuple):
    kept: list[Batch]
    cycled: list[Batch]
    """Those that linger come first, so that nothing is seen without what ends it."""


class QuietProbes:
    def __init__(self, programs: ProbePrograms) -> None:
        self._programs = programs
        self._quiet: set[Probe] = set()
        """The probes that were not hit when tried. Rare ones count as quiet without a trial."""
        self._evicted: set[Probe] = set()
        self._windows = 0
        self._tried = self._judged = False
        self._arranged: dict[tuple[Probe, ...], Arrangement] = {}

    def holds(self, probes: Iterable[Probe]) -> bool:
        return all(probe.stay is Stay.ALWAYS or self._is_quiet(probe) for probe in probes)

    def arrange(self, probes: tuple[Probe, ...]) -> Arrangement:
        if (known := self._arranged.get(probes)) is None:
            kept = [probe for probe in probes if self.holds([probe])]
            cycled = [probe for probe in probes if not self.holds([probe])]
            cycled.sort(key=lambda probe: (probe.stay is not Stay.LINGER, not probe.returning))
            rare = into_batches(probe for probe in kept if probe.rare)
            others = into_batches(probe for probe in kept if not probe.rare)
            known = Arrangement(rare + others, into_batches(cycled))
            self._arranged = {probes: known}
        return known

    def take_untried(self, probes: tuple[Probe, ...]) -> list[Probe]:
        """At the first call, the probes that are worth trying singly before all are set."""
        tried, self._tried = self._tried, True
        cycled = [] if tried else [p for p in probes if not (self.holds([p]) or p.returning)]
        return cycled if len(cycled) in _WORTH_TRYING else []

    def keep_unhit(self, probes: Collection[Probe]) -> None:
        self._quiet = set(probes) - self._hit(probes, since=1)
        self._arranged = {}

    def review(self, probes: tuple[Probe, ...], hits: int) -> None:
        """Call it as each window closes. It judges once, so an evicted probe does not come back."""
        if not self._judged and hits:
            self._evict(probes, since=1)
            self._windows += 1
            if self._windows == _WINDOWS_TO_JUDGE or hits >= _HITS_TO_JUDGE:
                self._judged = True
                self.keep_unhit(probes)

    def evict_busy(self, probes: tuple[Probe, ...], last_hit: int) -> bool:
        """Cycles the quiet probes that were hit around `last_hit`. False if there are none."""
        return self._evict(probes, max(last_hit - _JUST_NOW_NS, 1))

    def _evict(self, probes: tuple[Probe, ...], since: int) -> bool:
        busy = self._hit([probe for probe in probes if self._is_quiet(probe)], since)
        self._evicted |= busy
        self._arranged = {}
        return bool(busy)

    def _hit(self, probes: Collection[Probe], since: int) -> set[Probe]:
        """The probes that were hit since then, and those that share their breakpoints."""
        hit = {(p.binary, p.site.offset) for p in probes if self._programs.last_hit(p) >= since}
        return {probe for probe in probes if (probe.binary, probe.site.offset) in hit}

    def _is_quiet(self, probe: Probe) -> bool:
        return (probe.rare or probe in self._quiet) and probe not in self._evicted
