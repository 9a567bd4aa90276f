"""CPU samples: how many, how good, and where the time went."""

from ebpfprof.analysis.results import Results
from ebpfprof.recording.model import UnwindStatus
from ebpfprof.recording.tree import CallTree
from ebpfprof.server.metrics.family import Families, counter, gauge, label_value
from ebpfprof.server.settings import WebSettings


def families(results: Results, settings: WebSettings) -> Families:
    health = results.cpu.health
    yield counter("samples", "CPU samples recorded.", health.samples)

    # Each reason starts at 0, or rate() would miss its first occurrence.
    zeroes = {status.name.lower(): 0 for status in UnwindStatus if status != UnwindStatus.COMPLETE}
    yield counter(
        "truncated_samples",
        "CPU samples with an incomplete stack.",
        zeroes | health.truncated,
        "reason",
    )

    yield counter(
        "cpu_seconds",
        "CPU time of the profiled processes, by the kind of code that was running.",
        {code: weight / 1e9 for code, weight in results.cpu.by_kind.items()},
        "code",
    )

    if health.named is not None:
        yield gauge("named_ratio", "Share of CPU time in functions with a name.", health.named)
    if settings.metrics_functions:
        meaning = "CPU time in the hottest functions, without their callees."
        hottest = _hottest(results.cpu.tree, settings.metrics_functions)
        yield counter("function_cpu_seconds", meaning, hottest, "function", "module")


def _hottest(tree: CallTree, count: int) -> dict[tuple[str, str], float]:
    weights: dict[tuple[str, str], int] = {}
    for label, self_weight, _ in tree.functions():
        if label.is_code and self_weight:
            key = (label_value(label.function), label_value(label.module))
            if key in weights or len(weights) < count:
                weights[key] = weights.get(key, 0) + self_weight
    return {key: weight / 1e9 for key, weight in weights.items()}
