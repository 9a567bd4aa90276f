"""Keeps the detection of language runtimes going, whatever is profiled."""

from ebpfprof.capture.collectors.collector import Collector
from ebpfprof.capture.process.images import Image


class RuntimeCollector(Collector):
    name = "runtimes"

    @property
    def prepared(self) -> bool:
        return self.context.runtimes.settled

    def image_changed(self, image: Image) -> None:
        self.context.runtimes.image_changed(image)

    def poll(self, now: int) -> None:
        self.context.runtimes.poll()

    def tick(self, now: int) -> None:
        self.context.runtimes.tick(now)
