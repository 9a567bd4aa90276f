"""The collectors of a run. One that fails loses its probes, and the others go on."""

import contextlib
import select
import time
from collections.abc import Iterator

from ebpfprof.capture.collectors.collector import Collector
from ebpfprof.capture.context import Context
from ebpfprof.capture.process.images import Image
from ebpfprof.common.units import SECOND


class CollectorSet:
    def __init__(self, context: Context, collectors: list[Collector], epoll: select.epoll) -> None:
        self._context, self._collectors, self._epoll = context, collectors, epoll
        for collector in collectors:
            epoll.register(collector, select.EPOLLIN)

    @property
    def prepared(self) -> bool:
        return all(collector.prepared for collector in self._collectors)

    @property
    def needs_fast_poll(self) -> bool:
        return any(collector.needs_fast_poll for collector in self._collectors)

    def poll(self, now: int) -> None:
        for collector in list(self._collectors):
            with self._isolated(collector):
                collector.poll(now)

    def images_changed(self, changed: list[Image], after_tables: list[Image]) -> None:
        """`after_tables` is for the collectors that `searches_binaries`."""
        for collector in list(self._collectors) if changed or after_tables else ():
            with self._isolated(collector):
                for image in after_tables if collector.searches_binaries else changed:
                    collector.image_changed(image)

    def tick(self, now: int) -> None:
        for collector in list(self._collectors):
            with self._isolated(collector):
                collector.tick(now)

    def stop(self, *, unsearched: bool) -> None:
        for collector in list(self._collectors):
            with self._isolated(collector):
                if unsearched:
                    collector.ended_too_soon()
                collector.stop()

    @contextlib.contextmanager
    def _isolated(self, collector: Collector) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._collectors.remove(collector)
            with contextlib.suppress(OSError, ValueError):
                self._epoll.unregister(collector)
            with contextlib.suppress(Exception):
                collector.stop()
            sink, name = self._context.sink, collector.name
            seconds = sink.since_start(time.monotonic_ns()) / SECOND
            what = f"The {name} collector failed after {seconds:.1f} s"
            sink.notice_failure(name, f"{what} and recorded nothing from then on", error)
