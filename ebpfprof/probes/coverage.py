"""Tells the recording for how long a collector's probes were armed, and what they cost."""

from collections.abc import Iterable

from ebpfprof.probes.meter import IDLE_SHARE, Meter
from ebpfprof.probes.probe import Gap, Window
from ebpfprof.process.images import Image
from ebpfprof.recording.model import Armed
from ebpfprof.stacks.journal import Journal
from ebpfprof.units import SECOND

_MEMORY = 0.7
"""What is left of the past after a second."""


class Coverage:
    def __init__(self, name: str, journal: Journal) -> None:
        self._name, self._journal = name, journal
        self._spans: dict[Image, tuple[int, int, int]] = {}
        self._read: dict[Meter, tuple[int, float]] = {}
        self._cost = self._basis = 0.0
        self._read_at = 0

    def add(self, window: Window) -> None:
        since, _, armed = self._spans.get(window.image, (window.since, 0, 0))
        self._spans[window.image] = since, window.end, armed + window.end - window.start

    def add_gap(self, gap: Gap) -> None:
        since, _, armed = self._spans.get(gap.image, (gap.since, 0, 0))
        self._spans[gap.image] = since, gap.end, armed

    def flush(self) -> None:
        journal = self._journal
        for image, (since, end, armed) in self._spans.items():
            if image.name:  # A command that has yet to exec is no process of the recording.
                span = journal.since_start(since), journal.since_start(end)
                armed = min(armed, span[1] - span[0])
                journal.emit(Armed(self._name, journal.process_id(image), *span, armed))
        self._spans.clear()

    def overhead(self, meters: Iterable[Meter], now: int) -> float | None:
        """The share of the probed processes' time over the last few seconds, if there is news."""
        before, self._read = self._read, {meter: (meter.cost, meter.basis) for meter in meters}
        cost = sum(new[0] - before.get(meter, (0, 0))[0] for meter, new in self._read.items())
        basis = sum(new[1] - before.get(meter, (0, 0))[1] for meter, new in self._read.items())
        if not basis:
            return None
        kept, self._read_at = _MEMORY ** ((now - self._read_at) / SECOND), now
        self._cost, self._basis = kept * self._cost + cost, kept * self._basis + basis
        # A reading stands for a second, even if the probes began just before it with a window.
        least = IDLE_SHARE * min(SECOND, self._journal.since_start(now))
        return min(1.0, self._cost / max(self._basis, least))
