"""The profiled processes, summed: a series for each would have no bound."""

from collections.abc import Iterator

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from ebpfprof.analysis.results import Results
from ebpfprof.server.settings import WebSettings


def families(results: Results, settings: WebSettings) -> Iterator[Metric]:
    recording = results.recording
    if results.faults.collected:
        meaning = "Page faults, minor and major."
        yield CounterMetricFamily("ebpfprof_page_faults", meaning, results.faults.count)
    running = [process.id for process in recording.processes.values() if process.end_ns is None]
    yield GaugeMetricFamily(
        "ebpfprof_target_processes", "Profiled processes that are running.", len(running)
    )
    yield GaugeMetricFamily(
        "ebpfprof_target_resident_memory_bytes",
        "Summed resident memory of the profiled processes.",
        recording.latest_sum("rss_bytes", running),
    )
