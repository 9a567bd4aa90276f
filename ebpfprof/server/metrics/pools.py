"""Declared allocators. A pool's name comes from the target, so it is shown like a function's."""

from collections import defaultdict
from collections.abc import Iterator

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from ebpfprof.analysis.pools import Pool
from ebpfprof.analysis.results import Results
from ebpfprof.common.text import printable
from ebpfprof.recording.facts import ProcessPools
from ebpfprof.server.settings import WebSettings

_FAMILIES = [
    (CounterMetricFamily, "allocations", "allocs", "Objects seen to be taken from pools."),
    (CounterMetricFamily, "frees", "frees", "Objects seen to be given back."),
    (CounterMetricFamily, "allocated_bytes", "bytes", "Bytes seen to be taken."),
    (GaugeMetricFamily, "live_objects", "live", "Objects taken and not given back, if known."),
    (GaugeMetricFamily, "live_bytes", "live_bytes", "Their bytes, if known."),
]


def families(results: Results, settings: WebSettings) -> Iterator[Metric]:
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
        family = kind(f"ebpfprof_pool_{name}", meaning, labels=["allocator", "pool"])
        for labels, members in series.items():
            counted = [p for p in members if kind is CounterMetricFamily or not p.ended]
            values = [getattr(pool, field) for pool in counted]
            if None not in values:
                family.add_metric(labels, sum(values))
        yield family
