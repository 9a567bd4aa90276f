"""The functions that `--calls` matched: together, and one by one if names are allowed."""

from msgspec.structs import replace

from ebpfprof.analysis.calls import by_function
from ebpfprof.analysis.results import Results
from ebpfprof.server.metrics.family import Families, counter, gauge, label_value
from ebpfprof.server.settings import WebSettings


def families(results: Results, settings: WebSettings) -> Families:
    rows = results.calls.counts
    if not results.calls.collected:
        return
    yield counter(
        "calls", "Calls of the functions that --calls matched.", sum(r.calls for r in rows)
    )
    yield counter("timed_calls", "Those whose end was seen.", sum(row.timed for row in rows))
    seconds = sum(row.nanoseconds for row in rows) / 1e9
    yield counter("call_seconds", "Time in the timed calls.", seconds)
    if not settings.metrics_functions:
        return
    named = (replace(row, function=label_value(row.function), module="") for row in rows)
    shown = by_function(named)[: settings.metrics_functions]
    calls = {row.function: row.calls for row in shown}
    times = {row.function: row.nanoseconds / 1e9 for row in shown}
    longest = {row.function: row.longest / 1e9 for row in shown}
    yield counter("function_calls", "Calls.", calls, "function")
    yield counter("function_call_seconds", "Time in them.", times, "function")
    yield gauge("function_longest_call_seconds", "The longest.", longest, "function")
