"""Garbage collections, seen at the points that each runtime declares."""

from ebpfprof.capture.collectors.gc.points import PointCollector
from ebpfprof.capture.collectors.settings import Settings
from ebpfprof.capture.probes.probe import Pacing
from ebpfprof.capture.process.images import Image


class GcCollector(PointCollector):
    name = "gc"
    hot = False

    @classmethod
    def profiles(cls, settings: Settings) -> list[str]:
        return ["gc_pause"] if settings.gc else []

    def pacing(self) -> Pacing:
        return Pacing(start_wide=True, sparse=True)

    def gave_up(self, image: Image, reason: str) -> None:
        for instance in self.context.runtimes.of(image):
            title = instance.build.runtime.title
            instance.problems["gc"] = (
                f"{title}'s collections were not observed to the end: {reason}."
            )


COLLECTOR = GcCollector
