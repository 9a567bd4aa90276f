"""The functions that `--calls` matched: together, and one by one if names are allowed."""

from collections.abc import Iterator
from dataclasses import replace

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from ebpfprof.analysis.calls import by_function, by_thread
from ebpfprof.recording.reader import Recording
from ebpfprof.server.metrics.cpu import LONGEST_LABEL
from ebpfprof.server.settings import WebSettings
from ebpfprof.text import printable


def families(recording: Recording, settings: WebSettings) -> Iterator[Metric]:
    rows = by_thread(recording)
    if not (rows or recording.run.settings.get("calls")):
        return
    yield CounterMetricFamily(
        "ebpfprof_calls", "Calls of the functions that --calls matched.", sum(r.calls for r in rows)
    )
    yield CounterMetricFamily(
        "ebpfprof_timed_calls", "Those whose end was seen.", sum(row.timed for row in rows)
    )
    seconds = sum(row.nanoseconds for row in rows) / 1e9
    yield CounterMetricFamily("ebpfprof_call_seconds", "Time in the timed calls.", seconds)
    if not settings.metrics_functions:
        return
    named = (replace(r, function=printable(r.function)[:LONGEST_LABEL], module="") for r in rows)
    labels = ["function"]
    calls = CounterMetricFamily("ebpfprof_function_calls", "Calls.", labels=labels)
    times = CounterMetricFamily("ebpfprof_function_call_seconds", "Time in them.", labels=labels)
    longest = GaugeMetricFamily(
        "ebpfprof_function_longest_call_seconds", "The longest.", labels=labels
    )
    for row in by_function(named)[: settings.metrics_functions]:
        calls.add_metric([row.function], row.calls)
        times.add_metric([row.function], row.nanoseconds / 1e9)
        longest.add_metric([row.function], row.longest / 1e9)
    yield from (calls, times, longest)
