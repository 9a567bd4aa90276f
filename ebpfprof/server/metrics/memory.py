"""The targets' memory, summed: a series for each process would have no bound."""

from collections import Counter, defaultdict

from msgspec.structs import asdict

from ebpfprof.analysis.heap.leaks import Leak
from ebpfprof.analysis.heap.rules import Verdict
from ebpfprof.analysis.memory.leaks import find_leaks
from ebpfprof.analysis.memory.snapshots import Snapshots
from ebpfprof.analysis.pools import Pool
from ebpfprof.analysis.results import Results
from ebpfprof.common.collectors import SNAPSHOTS
from ebpfprof.common.snapshots import Parts
from ebpfprof.common.text import printable
from ebpfprof.recording.facts import ProcessPools
from ebpfprof.server.metrics.family import Families, counter, gauge

_STALE_NS = 300 * 10**9
"""A verdict must not keep an alert firing after its probes have been switched off."""
_POOL_FAMILIES = [
    (counter, "allocations", "allocs", "Objects seen to be taken from pools."),
    (counter, "frees", "frees", "Objects seen to be given back."),
    (counter, "allocated_bytes", "bytes", "Bytes seen to be taken."),
    (gauge, "live_objects", "live", "Objects taken and not given back, if known."),
    (gauge, "live_bytes", "live_bytes", "Their bytes, if known."),
]


def target_families(results: Results) -> Families:
    recording = results.recording
    if results.faults.collected:
        meaning = "Page faults, minor and major."
        yield counter("page_faults", meaning, results.faults.count)
    running = [process.id for process in recording.processes.values() if process.end_ns is None]
    yield gauge("target_processes", "Profiled processes that are running.", len(running))
    meaning = "Summed resident memory of the profiled processes."
    yield gauge("target_resident_memory_bytes", meaning, recording.latest_sum("rss_bytes", running))


def heap_families(results: Results) -> Families:
    heap = results.heap
    if not heap.collected:
        return
    bound = " An estimate, unless the mode is exact."
    yield counter("heap_allocated_bytes", f"Bytes allocated.{bound}", heap.total.alloc_bytes)
    yield counter("heap_allocations", f"Blocks allocated.{bound}", heap.total.allocs)
    live = "allocated since the start and not freed."
    yield gauge("heap_live_bytes", f"Bytes {live}{bound}", heap.total.live_bytes)
    yield gauge("heap_live_blocks", f"Blocks {live}{bound}", heap.total.live)
    meaning = "1 if the amounts are lower bounds and no estimates."
    yield gauge("heap_lower_bound", meaning, heap.accuracy.lower_bound)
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


def leak_families(results: Results) -> Families:
    heap, snapshots = results.heap, Snapshots(results.recording, running=True)
    if not (heap.collected or results.recording.run.settings.get(SNAPSHOTS.name)):
        return
    lately = results.recording.duration_ns - _STALE_NS

    def is_current(leak: Leak) -> bool:
        summary = heap.summaries.get(leak.process.id)
        probed = summary is not None and summary.end_ns > lately
        return snapshots.is_current(leak.process.id) if leak.holding else probed

    found = [
        k.judgement
        for k in find_leaks(heap, snapshots)
        if k.process.end_ns is None and is_current(k)
    ]
    meaning = "Growth of the allocation sites and holders that are judged to be growing."
    yield gauge("heap_leak_bytes_per_second", meaning, sum(j.bytes_per_second or 0 for j in found))
    counts = Counter(judgement.verdict for judgement in found)
    sites = {verdict.value: counts[verdict] for verdict in Verdict}
    yield gauge("heap_sites", "Allocation sites and holders.", sites, "verdict")

    latest = [
        fact.snapshot for process, fact in snapshots.latest.items() if snapshots.is_current(process)
    ]
    yield gauge("memory_processes", "Running processes that have a recent snapshot.", len(latest))
    if latest:
        parts = {name: sum(getattr(s.parts, name) for s in latest) for name in asdict(Parts())}
        yield gauge("memory_bytes", "Their resident memory.", parts, "part")
    if lost := [each.lost_bytes for each in latest if each.lost_bytes is not None]:
        yield gauge("memory_lost_bytes", "Their native blocks that nothing points to.", sum(lost))


def pool_families(results: Results, most_names: int) -> Families:
    """A pool's name comes from the target, so it is shown only where a function's is."""
    if not (found := results.pools):
        return
    # The first to be seen keep their labels, so that no counter ever falls.
    facts = results.recording.facts(ProcessPools).values()
    seen = (row.name for fact in facts for row in fact.pools)
    shown = list(dict.fromkeys(filter(None, seen)))[:most_names]
    series: defaultdict[tuple[str, str], list[Pool]] = defaultdict(list)
    for pool in found:
        series[printable(pool.allocator), pool.pool if pool.pool in shown else ""].append(pool)
    for kind, name, field, meaning in _POOL_FAMILIES:
        known = {}
        for labels, members in series.items():
            values = [getattr(pool, field) for pool in members if kind is counter or not pool.ended]
            if None not in values:
                known[labels] = sum(values)
        yield kind(f"pool_{name}", meaning, known, "allocator", "pool")
