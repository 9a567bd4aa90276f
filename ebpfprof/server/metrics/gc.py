"""Garbage collection, summed by runtime: a series for each process would have no bound."""

from collections import defaultdict

from prometheus_client.metrics_core import HistogramMetricFamily

from ebpfprof.analysis.results import Results
from ebpfprof.common.units import SECOND
from ebpfprof.recording.gc import GcSummary, Generation
from ebpfprof.server.metrics.family import Families, counter, gauge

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


def gc_families(results: Results) -> Families:
    found = results.gc.summaries
    running = [s for s in found if results.recording.processes[s.process].end_ns is None]
    yield from _by_generation(found)
    for field, meaning in _TOTALS.items():
        yield counter(f"managed_{field}", meaning, _summed(found, field), "runtime")
    for field, meaning in _LEVELS.items():
        yield gauge(f"managed_{field}", meaning, _summed(running, field), "runtime")
    armed, watched = _summed(found, "armed_ns"), _summed(found, "watched_ns")
    shares = {runtime: armed[runtime] / max(1, watched[runtime]) for runtime in armed}
    meaning = "Share of the time in which collections were observed."
    yield gauge("gc_coverage_ratio", meaning, shares, "runtime")


def _summed(found: list[GcSummary], field: str) -> dict[str, int]:
    """A runtime that cannot give the figure gets no series."""
    sums: defaultdict[str, int] = defaultdict(int)
    for summary in found:
        if (amount := getattr(summary, field)) is not None:
            sums[summary.runtime] += amount
    return sums


def _by_generation(found: list[GcSummary]) -> Families:
    groups: defaultdict[tuple[str, str], list[Generation]] = defaultdict(list)
    for summary in found:
        for number, generation in enumerate(summary.generations):
            groups[summary.runtime, str(number)].append(generation)
    labels = ["runtime", "generation"]
    pauses = HistogramMetricFamily("ebpfprof_gc_pause_seconds", "Observed pauses.", labels=labels)
    for key, generations in sorted(groups.items()):
        counts = [bucket for generation in generations for bucket in generation.buckets]
        buckets: list[tuple[str, float]] = [
            (str(limit / SECOND), sum(count for bound, count in counts if bound <= limit))
            for limit in _BOUNDS
        ]
        buckets.append(("+Inf", sum(count for _, count in counts)))
        pauses.add_metric(key, buckets, sum(each.pause_ns for each in generations) / SECOND)
    yield pauses
    collections = {key: sum(each.collections for each in groups[key]) for key in sorted(groups)}
    yield counter("gc_collections", "Observed collections.", collections, *labels)
