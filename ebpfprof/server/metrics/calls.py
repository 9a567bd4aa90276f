"""The functions that `--calls` matched: together, and one by one if names are allowed."""

from collections.abc import Iterator

from msgspec.structs import replace
from prometheus_client.metrics_core import CounterMetricFamily, Metric

from ebpfprof.analysis.calls import by_function
from ebpfprof.analysis.results import Results
from ebpfprof.server.families import counters, gauges, label_value
from ebpfprof.server.settings import WebSettings


def families(results: Results, settings: WebSettings) -> Iterator[Metric]:
    rows = results.calls.counts
    if not results.calls.collected:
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
    named = (replace(row, function=label_value(row.function), module="") for row in rows)
    shown = by_function(named)[: settings.metrics_functions]
    calls = {row.function: row.calls for row in shown}
    times = {row.function: row.nanoseconds / 1e9 for row in shown}
    longest = {row.function: row.longest / 1e9 for row in shown}
    yield counters("ebpfprof_function_calls", "Calls.", "function", calls)
    yield counters("ebpfprof_function_call_seconds", "Time in them.", "function", times)
    yield gauges("ebpfprof_function_longest_call_seconds", "The longest.", "function", longest)
