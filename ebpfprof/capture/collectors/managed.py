"""Allocation in managed heaps, at the points that are passed too often to be paid for first."""

from ebpfprof.capture.collectors.gc.points import PointCollector
from ebpfprof.capture.collectors.settings import Settings
from ebpfprof.capture.probes.probe import Pacing


class ManagedCollector(PointCollector):
    name = "managed"
    hot = True

    @classmethod
    def profiles(cls, settings: Settings) -> list[str]:
        return ["managed_space", "managed_objects"] if settings.gc else []

    def pacing(self) -> Pacing:
        return Pacing()


COLLECTOR = ManagedCollector
