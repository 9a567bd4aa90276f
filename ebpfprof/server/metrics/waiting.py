"""Time off the CPU and in locks, over all watched threads."""

from ebpfprof.analysis.results import Results
from ebpfprof.server.metrics.family import Families, counter, gauge
from ebpfprof.server.settings import WebSettings

_SECONDS = {
    "offcpu": "Time that threads slept or were blocked.",
    "runqueue": "Time that threads were ready to run and waited for a CPU.",
    "lock_wait": "Time that threads waited for locks.",
    "lock_held": "Time that threads held pthread mutexes and rwlocks.",
}


def families(results: Results, settings: WebSettings) -> Families:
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
