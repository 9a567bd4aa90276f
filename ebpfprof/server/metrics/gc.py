"""Garbage collection, summed by runtime: a series for each process would have no bound."""

from collections import defaultdict
from collections.abc import Iterator

from prometheus_client.metrics_core import CounterMetricFamily, HistogramMetricFamily, Metric

from ebpfprof.analysis.results import Results
from ebpfprof.common.units import SECOND
from ebpfprof.recording.gc import GcSummary, Generation
from ebpfprof.server.families import counters, gauges
from ebpfprof.server.settings import WebSettings

# From 10 µs to 5 s. Each is one of the recording's own bounds, so the counts are exact.
_BOUNDS = [round(step * 10**power) for power in range(4, 10) for step in (1, 2.5, 5)]
_TOTALS = {
    "allocated_bytes": "Bytes allocated in garbage-collected heaps.",
    "allocated_objects": "Objects allocated in garbage-collected heaps.",
}
_LEVELS = {
    "heap_bytes": "Size of the running processes' garbage-collected heaps.",
    "live_bytes": "What was live in them after the latest collection.",
}


def families(results: Results, settings: WebSettings) -> Iterator[Metric]:
    found = results.gc.summaries
    running = [s for s in found if results.recording.processes[s.process].end_ns is None]
    yield from _by_generation(found)
    for field, meaning in _TOTALS.items():
        yield counters(f"ebpfprof_managed_{field}", meaning, "runtime", _summed(found, field))
    for field, meaning in _LEVELS.items():
        yield gauges(f"ebpfprof_managed_{field}", meaning, "runtime", _summed(running, field))
    armed, watched = _summed(found, "armed_ns"), _summed(found, "watched_ns")
    yield gauges(
        "ebpfprof_gc_coverage_ratio",
        "Share of the time in which collections were observed.",
        "runtime",
        {runtime: armed[runtime] / max(1, watched[runtime]) for runtime in armed},
    )


def _summed(found: list[GcSummary], field: str) -> dict[str, int]:
    """A runtime that cannot give the figure gets no series."""
    sums: defaultdict[str, int] = defaultdict(int)
    for summary in found:
        if (amount := getattr(summary, field)) is not None:
            sums[summary.runtime] += amount
    return sums


def _by_generation(found: list[GcSummary]) -> Iterator[Metric]:
    groups: defaultdict[tuple[str, str], list[Generation]] = defaultdict(list)
    for summary in found:
        for number, generation in enumerate(summary.generations):
            groups[summary.runtime, str(number)].append(generation)
    labels = ["runtime", "generation"]
    pauses = HistogramMetricFamily("ebpfprof_gc_pause_seconds", "Observed pauses.", labels=labels)
    collections = CounterMetricFamily(
        "ebpfprof_gc_collections", "Observed collections.", labels=labels
    )
    for key, generations in sorted(groups.items()):
        counts = [bucket for generation in generations for bucket in generation.buckets]
        buckets: list[tuple[str, float]] = [
            (str(limit / SECOND), sum(count for bound, count in counts if bound <= limit))
            for limit in _BOUNDS
        ]
        buckets.append(("+Inf", sum(count for _, count in counts)))
        pauses.add_metric(key, buckets, sum(each.pause_ns for each in generations) / SECOND)
        collections.add_metric(key, sum(each.collections for each in generations))
    yield from (pauses, collections)
