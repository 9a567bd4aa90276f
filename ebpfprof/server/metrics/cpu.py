"""CPU samples: how many, how good, and where the time went."""

from collections.abc import Iterator

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from ebpfprof.analysis.results import Results
from ebpfprof.recording.model import ModuleKind, UnwindStatus
from ebpfprof.recording.tree import CallTree
from ebpfprof.server.families import counters, label_value
from ebpfprof.server.settings import WebSettings


def families(results: Results, settings: WebSettings) -> Iterator[Metric]:
    health = results.cpu.health
    yield CounterMetricFamily("ebpfprof_samples", "CPU samples recorded.", health.samples)

    # Each reason starts at 0, or rate() would miss its first occurrence.
    zeroes = {ending.name.lower(): 0 for ending in UnwindStatus if ending != UnwindStatus.COMPLETE}
    yield counters(
        "ebpfprof_truncated_samples",
        "CPU samples with an incomplete stack.",
        "reason",
        zeroes | health.truncated,
    )

    weights = {
        kind.value: sum(share.weight for share in health.modules if share.module.kind == kind)
        for kind in ModuleKind
    }
    weights["unknown"] = health.weight - sum(weights.values())
    yield counters(
        "ebpfprof_cpu_seconds",
        "CPU time of the profiled processes, by the kind of code that was running.",
        "code",
        {code: weight / 1e9 for code, weight in weights.items()},
    )

    if health.named is not None:
        yield GaugeMetricFamily(
            "ebpfprof_named_ratio", "Share of CPU time in functions with a name.", health.named
        )
    if settings.metrics_functions:
        yield _hottest(results.cpu.tree, settings.metrics_functions)


def _hottest(tree: CallTree, count: int) -> Metric:
    weights: dict[tuple[str, str], int] = {}
    for label, self_weight, _ in tree.functions():
        if label.is_code and self_weight:
            key = (label_value(label.function), label_value(label.module))
            if key in weights or len(weights) < count:
                weights[key] = weights.get(key, 0) + self_weight
    family = CounterMetricFamily(
        "ebpfprof_function_cpu_seconds",
        "CPU time in the hottest functions, without their callees.",
        labels=["function", "module"],
    )
    for key, weight in weights.items():
        family.add_metric(key, weight / 1e9)
    return family
