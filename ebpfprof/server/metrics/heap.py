"""The native heap, summed over the profiled processes."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import asdict
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from ebpfprof.analysis.heap.rules import Verdict
from ebpfprof.analysis.results import Results
from ebpfprof.server.families import gauges
from ebpfprof.server.settings import WebSettings

_STALE_NS = 300 * 10**9
"""A verdict must not keep an alert firing after its probes have been switched off."""


def families(results: Results, settings: WebSettings) -> Iterator[Metric]:
    heap = results.heap
    if not heap.collected:
        return
    bound = " An estimate, unless the mode is exact."
    yield CounterMetricFamily(
        "ebpfprof_heap_allocated_bytes", f"Bytes allocated.{bound}", heap.total.alloc_bytes
    )
    yield CounterMetricFamily(
        "ebpfprof_heap_allocations", f"Blocks allocated.{bound}", heap.total.allocs
    )
    watched = {
        process
        for process, summary in heap.summaries.items()
        if summary.end_ns > results.recording.duration_ns - _STALE_NS
    }
    found = [
        leak.judgement
        for leak in results.leaks
        if leak.process.end_ns is None and leak.process.id in watched
    ]
    levels = {
        "live_bytes": (
            f"Bytes allocated since the start and not freed.{bound}",
            heap.total.live_bytes,
        ),
        "live_blocks": (f"Blocks allocated since the start and not freed.{bound}", heap.total.live),
        "lower_bound": (
            "1 if the amounts are lower bounds and no estimates.",
            heap.accuracy.lower_bound,
        ),
        "leak_bytes_per_second": (
            "Growth of the allocation sites that are judged to be growing.",
            sum(judgement.bytes_per_second or 0 for judgement in found),
        ),
    }
    for name, (description, value) in levels.items():
        yield GaugeMetricFamily(f"ebpfprof_heap_{name}", description, value)

    intervals = {
        "allocated_bytes": ("bytes", heap.accuracy.bytes),
        "allocations": ("blocks", heap.accuracy.blocks),
    }
    for name, (unit, interval) in intervals.items():
        if interval:
            description = f"The least and the most {unit} allocated, as windows tell."
            yield gauges(f"ebpfprof_heap_{name}_interval", description, "end", asdict(interval))

    modes = {name: name == heap.mode for name in ("exact", "sampled", "windowed")}
    yield gauges("ebpfprof_heap_mode", "How the heap is probed.", "mode", modes)
    counts = Counter(judgement.verdict for judgement in found)
    sites = {verdict.value: counts[verdict] for verdict in Verdict}
    yield gauges("ebpfprof_heap_sites", "Allocation sites.", "verdict", sites)
