"""Where the targets' time went: on the CPU, in the functions of `--calls`, and in waits."""

from collections import Counter

from msgspec.structs import replace

from ebpfprof.analysis.calls import by_function
from ebpfprof.analysis.results import Results
from ebpfprof.recording.model import UnwindStatus
from ebpfprof.recording.tree import CallTree
from ebpfprof.server.metrics.family import Families, counter, gauge, label_value

_SECONDS = {
    "offcpu": "Time that threads slept or were blocked.",
    "runqueue": "Time that threads were ready to run and waited for a CPU.",
    "lock_wait": "Time that threads waited for locks.",
    "lock_held": "Time that threads held pthread mutexes and rwlocks.",
}


def cpu_families(results: Results, most_names: int) -> Families:
    health = results.cpu.health
    yield counter("samples", "CPU samples recorded.", health.samples)

    # Each reason starts at 0, or rate() would miss its first occurrence.
    zeroes = {status.name.lower(): 0 for status in UnwindStatus if status != UnwindStatus.COMPLETE}
    meaning = "CPU samples with an incomplete stack."
    yield counter("truncated_samples", meaning, zeroes | health.truncated, "reason")
    meaning = "CPU time of the profiled processes, by the kind of code that was running."
    seconds = {code: weight / 1e9 for code, weight in results.cpu.by_kind.items()}
    yield counter("cpu_seconds", meaning, seconds, "code")
    if health.named is not None:
        yield gauge("named_ratio", "Share of CPU time in functions with a name.", health.named)
    if most_names:
        meaning = "CPU time in the hottest functions, without their callees."
        hottest = _hottest(results.cpu.tree, most_names)
        yield counter("function_cpu_seconds", meaning, hottest, "function", "module")


def _hottest(tree: CallTree, count: int) -> dict[tuple[str, str], float]:
    weights = Counter[tuple[str, str]]()
    for label, self_weight, _ in tree.functions():
        key = label_value(label.function), label_value(label.module)
        if label.is_code and self_weight and (key in weights or len(weights) < count):
            weights[key] += self_weight
    return {key: weight / 1e9 for key, weight in weights.items()}


def call_families(results: Results, most_names: int) -> Families:
    if not results.calls.collected:
        return
    rows, meaning = results.calls.counts, "Calls of the functions that --calls matched."
    yield counter("calls", meaning, sum(row.calls for row in rows))
    yield counter("timed_calls", "Those whose end was seen.", sum(row.timed for row in rows))
    seconds = sum(row.nanoseconds for row in rows) / 1e9
    yield counter("call_seconds", "Time in the timed calls.", seconds)
    if not most_names:
        return
    named = (replace(row, function=label_value(row.function), module="") for row in rows)
    shown = by_function(named)[:most_names]
    calls = {row.function: row.calls for row in shown}
    times = {row.function: row.nanoseconds / 1e9 for row in shown}
    longest = {row.function: row.longest / 1e9 for row in shown}
    yield counter("function_calls", "Calls.", calls, "function")
    yield counter("function_call_seconds", "Time in them.", times, "function")
    yield gauge("function_longest_call_seconds", "The longest.", longest, "function")


def wait_families(results: Results) -> Families:
    waiting, locks = results.waiting, results.locks
    for profile, total in (waiting.total_ns | locks.total_ns).items():
        yield counter(f"{profile}_seconds", _SECONDS[profile], total / 1e9)
    if "offcpu" in waiting.recorded:
        woken = "Times that a blocked thread was woken."
        yield counter("wakeups", woken, waiting.wakeups)
        preempted = "Times that a thread lost its CPU and stayed ready to run."
        yield counter("preemptions", preempted, waiting.preemptions)
    if "lock_wait" in locks.recorded:
        yield gauge(
            "oldest_lock_wait_seconds",
            "How long the thread that has waited longest for a lock, and still does, has waited.",
            locks.oldest_ongoing_ns / 1e9,
        )
