"""The native heap, summed over the profiled processes."""

from collections import Counter

from msgspec.structs import asdict

from ebpfprof.analysis.heap.rules import Verdict
from ebpfprof.analysis.results import Results
from ebpfprof.server.metrics.family import Families, counter, gauge
from ebpfprof.server.settings import WebSettings

_STALE_NS = 300 * 10**9
"""A verdict must not keep an alert firing after its probes have been switched off."""


def families(results: Results, settings: WebSettings) -> Families:
    heap = results.heap
    if not heap.collected:
        return
    bound = " An estimate, unless the mode is exact."
    yield counter("heap_allocated_bytes", f"Bytes allocated.{bound}", heap.total.alloc_bytes)
    yield counter("heap_allocations", f"Blocks allocated.{bound}", heap.total.allocs)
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
    live = "allocated since the start and not freed."
    yield gauge("heap_live_bytes", f"Bytes {live}{bound}", heap.total.live_bytes)
    yield gauge("heap_live_blocks", f"Blocks {live}{bound}", heap.total.live)
    meaning = "1 if the amounts are lower bounds and no estimates."
    yield gauge("heap_lower_bound", meaning, heap.accuracy.lower_bound)
    meaning = "Growth of the allocation sites that are judged to be growing."
    yield gauge("heap_leak_bytes_per_second", meaning, sum(j.bytes_per_second or 0 for j in found))
    intervals = {
        "allocated_bytes": ("bytes", heap.accuracy.bytes),
        "allocations": ("blocks", heap.accuracy.blocks),
    }
    for name, (unit, interval) in intervals.items():
        if interval:
            description = f"The least and the most {unit} allocated, as windows tell."
            yield gauge(f"heap_{name}_interval", description, asdict(interval), "end")

    modes = {name: name == heap.mode for name in ("exact", "sampled", "windowed")}
    yield gauge("heap_mode", "How the heap is probed.", modes, "mode")
    counts = Counter(judgement.verdict for judgement in found)
    sites = {verdict.value: counts[verdict] for verdict in Verdict}
    yield gauge("heap_sites", "Allocation sites.", sites, "verdict")
