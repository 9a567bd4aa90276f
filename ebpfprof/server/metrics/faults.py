"""Page faults."""

from collections.abc import Iterator

from prometheus_client.metrics_core import CounterMetricFamily, Metric

from ebpfprof.recording import query
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from ebpfprof.server.settings import WebSettings


def families(recording: Recording, settings: WebSettings) -> Iterator[Metric]:
    if "page_faults" in recording.run.profiles:
        totals = query.process_totals(recording, Selection("page_faults"))
        count = sum(total.weight for total in totals)
        yield CounterMetricFamily("ebpfprof_page_faults", "Page faults, minor and major.", count)
