"""Time off the CPU and in locks, over all watched threads."""

from collections.abc import Iterator

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from ebpfprof.recording import query
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.waits import Waits
from ebpfprof.server.settings import WebSettings

_SECONDS = {
    "offcpu": "Time that threads slept or were blocked.",
    "runqueue": "Time that threads were ready to run and waited for a CPU.",
    "lock_wait": "Time that threads waited for locks.",
    "lock_held": "Time that threads held pthread mutexes and rwlocks.",
}
_COUNTS = {
    "wakeups": "Times that a blocked thread was woken.",
    "preemptions": "Times that a thread lost its CPU and stayed ready to run.",
}


def families(recording: Recording, settings: WebSettings) -> Iterator[Metric]:
    def total(profile: str) -> int:
        return int(query.totals(recording, Selection(profile)).weights.sum())

    recorded = recording.run.profiles
    for profile, meaning in _SECONDS.items():
        if profile in recorded:
            yield CounterMetricFamily(f"ebpfprof_{profile}_seconds", meaning, total(profile) / 1e9)
    if "offcpu" in recorded:
        for counter, meaning in _COUNTS.items():
            yield CounterMetricFamily(f"ebpfprof_{counter}", meaning, total(counter))
    if "lock_wait" in recorded:
        facts = recording.facts(Waits).values()
        ongoing = [wait for waits in facts for wait in waits.ongoing if wait.for_lock]
        yield GaugeMetricFamily(
            "ebpfprof_oldest_lock_wait_seconds",
            "How long the thread that has waited longest for a lock, and still does, has waited.",
            max([0, *(wait.length_ns(recording.duration_ns) for wait in ongoing)]) / 1e9,
        )
