"""The profiled processes, summed: a series for each would have no bound."""

from ebpfprof.analysis.results import Results
from ebpfprof.server.metrics.family import Families, counter, gauge
from ebpfprof.server.settings import WebSettings


def families(results: Results, settings: WebSettings) -> Families:
    recording = results.recording
    if results.faults.collected:
        meaning = "Page faults, minor and major."
        yield counter("page_faults", meaning, results.faults.count)
    running = [process.id for process in recording.processes.values() if process.end_ns is None]
    yield gauge("target_processes", "Profiled processes that are running.", len(running))
    yield gauge(
        "target_resident_memory_bytes",
        "Summed resident memory of the profiled processes.",
        recording.latest_sum("rss_bytes", running),
    )
