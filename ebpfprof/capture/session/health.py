"""What the profiler itself costs, and how large its targets are."""

import os
import resource
import time

from ebpfprof.capture.context import Context
from ebpfprof.capture.kernel.costs import bpf_seconds
from ebpfprof.capture.process import procfs
from ebpfprof.capture.process.images import Image
from ebpfprof.common import text
from ebpfprof.common.units import SECOND
from ebpfprof.recording.model import Readings

# Reading PSS walks our page tables, which takes milliseconds.
_MEMORY_INTERVAL_NS = 15 * SECOND


class HealthMonitor:
    def __init__(self, context: Context, server_pid: int) -> None:
        self._context, self._server_pid = context, server_pid
        self._cpu_seconds = 0.0
        self._memory = 0
        self._memory_read_at = 0
        self._began = time.monotonic_ns()
        self._sizes: dict[Image, dict[str, float]] = {}

    def record(self, now: int) -> None:
        context, sink = self._context, self._context.sink
        context.budget.advance(0)  # for what was charged since the CPU time was read
        workers = context.worker.pid, context.snapshots.worker_pid
        pids = [pid for pid in (os.getpid(), self._server_pid, *workers) if pid]
        due = now - self._memory_read_at > _MEMORY_INTERVAL_NS or now - self._began < 3 * SECOND
        if due and now > self._memory_read_at:
            self._memory_read_at = now
            processes = sum(map(procfs.proportional_bytes, pids))
            self._memory = processes + context.bpf.memory_bytes()
        # A worker that has died counts among the children.
        ended = resource.getrusage(resource.RUSAGE_CHILDREN)
        running = sum(map(procfs.cpu_nanoseconds, pids)) / SECOND
        self._cpu_seconds = max(self._cpu_seconds, running + ended.ru_utime + ended.ru_stime)
        values: dict[str, float] = {
            "profiler_cpu_seconds": self._cpu_seconds,
            "profiler_memory_bytes": self._memory,
            "bpf_seconds": bpf_seconds(context.bpf.core),
            "worker_restarts": context.worker.restarts,
            **{f"lost.{name}": count for name, count in context.events.lost.items()},
            **{f"overhead.{name}": share for name, share in context.budget.spent.items()},
            **{f"run_overhead.{n}": share for n, share in context.budget.spent_in_all.items()},
        }
        sink.emit(Readings(sink.since_start(now), 0, values))
        self._report_idle_share()

        if due or not context.system_wide:
            self.record_sizes(now)

    def _report_idle_share(self) -> None:
        budget, sink = self._context.budget, self._context.sink
        elapsed = sink.since_start(time.monotonic_ns())
        granted = budget.idle_share * elapsed
        if budget.limit and elapsed > SECOND and granted > budget.limit * budget.cpu_ns:
            sink.notice(
                "budget.idle",
                f"The target used little CPU, so `leaks` allowed itself up to "
                f"{text.percent(budget.idle_share)} of a core, which is more than --max-overhead "
                "of the target's own time.",
            )

    def record_sizes(self, now: int) -> None:
        context, sink = self._context, self._context.sink
        known, self._sizes = self._sizes, {}
        for image in context.images:
            if image.end is None and (rss := procfs.resident_bytes(image.any_thread)):
                sizes = self._sizes[image] = {"rss_bytes": rss}
                if threads := procfs.thread_count(image.pid):
                    sizes["threads"] = threads
                changed = dict(sizes.items() - known.get(image, {}).items())
                if not context.system_wide:
                    changed["rss_bytes"] = rss
                if changed:
                    process = sink.process_id(image)
                    sink.emit(Readings(sink.since_start(now), process, changed))

    def summary(self, now: int) -> str:
        context, events = self._context, self._context.events
        minutes, seconds = divmod(round(context.sink.since_start(now) / SECOND), 60)
        return (
            f"{minutes}:{seconds:02}"
            f" | {events.counts['cpu']:,} samples, {events.lost.total():,} lost"
            f" | overhead {text.percent(sum(context.budget.spent_in_all.values()))}"
            f" | {text.size(self._memory)} | Ctrl-C ends"
        )
