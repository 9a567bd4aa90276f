"""Declared allocators. A pool's name comes from the target, so it is shown like a function's."""

from collections import defaultdict

from ebpfprof.analysis.pools import Pool
from ebpfprof.analysis.results import Results
from ebpfprof.common.text import printable
from ebpfprof.recording.facts import ProcessPools
from ebpfprof.server.metrics.family import Families, counter, gauge
from ebpfprof.server.settings import WebSettings

_FAMILIES = [
    (counter, "allocations", "allocs", "Objects seen to be taken from pools."),
    (counter, "frees", "frees", "Objects seen to be given back."),
    (counter, "allocated_bytes", "bytes", "Bytes seen to be taken."),
    (gauge, "live_objects", "live", "Objects taken and not given back, if known."),
    (gauge, "live_bytes", "live_bytes", "Their bytes, if known."),
]


def families(results: Results, settings: WebSettings) -> Families:
    if not (found := results.pools):
        return
    # The first to be seen keep their labels, so that no counter ever falls.
    facts = results.recording.facts(ProcessPools).values()
    seen = (row.name for fact in facts for row in fact.pools)
    shown = list(dict.fromkeys(filter(None, seen)))[: settings.metrics_functions]
    series: defaultdict[tuple[str, str], list[Pool]] = defaultdict(list)
    for pool in found:
        series[printable(pool.allocator), pool.pool if pool.pool in shown else ""].append(pool)
    for kind, name, field, meaning in _FAMILIES:
        known = {}
        for labels, members in series.items():
            values = [getattr(pool, field) for pool in members if kind is counter or not pool.ended]
            if None not in values:
                known[labels] = sum(values)
        yield kind(f"pool_{name}", meaning, known, "allocator", "pool")
