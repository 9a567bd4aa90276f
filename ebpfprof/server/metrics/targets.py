"""The profiled processes, summed: a series for each would have no bound."""

from collections.abc import Iterator

from prometheus_client.metrics_core import GaugeMetricFamily, Metric

from ebpfprof.recording.reader import Recording
from ebpfprof.server.settings import WebSettings


def families(recording: Recording, settings: WebSettings) -> Iterator[Metric]:
    running = [process.id for process in recording.processes.values() if process.end_ns is None]
    yield GaugeMetricFamily(
        "ebpfprof_target_processes", "Profiled processes that are running.", len(running)
    )
    yield GaugeMetricFamily(
        "ebpfprof_target_resident_memory_bytes",
        "Summed resident memory of the profiled processes.",
        recording.latest_sum("rss_bytes", running),
    )
