"""CPU samples, from a timer on each CPU.

A timer for each thread would start afresh with every thread, and so miss short ones, and it would
be reprogrammed at each of the target's context switches.
"""

import os
import time
from collections.abc import Iterable

from ebpfprof.capture.collectors.collector import Collector
from ebpfprof.capture.context import Context
from ebpfprof.capture.kernel import perf
from ebpfprof.capture.kernel.bpf import BpfObject
from ebpfprof.capture.kernel.costs import charged
from ebpfprof.capture.kernel.interrupts import interrupt_ns
from ebpfprof.capture.process import procfs
from ebpfprof.common.errors import UserError
from ebpfprof.common.units import SECOND
from ebpfprof.recording.model import Readings

_SAMPLES_TO_JUDGE = 20
_REVIEW_NS = SECOND // 20


class _TargetTime:
    """The targets' CPU time: the clocks of long-lived processes, and the samples of the others.

    Samples alone are too few under a light load, and clocks alone miss short-lived processes.
    """

    def __init__(self, sampler: BpfObject) -> None:
        self._clocked = sampler.maps["clocked_processes"]
        self._sampled, self._sampled_ns = sampler.maps["unclocked_time"], 0
        self._clocks: dict[int, int] = {}

    def take_ns(self, lasting: Iterable[int]) -> int:
        """Since the last call."""
        before, self._sampled_ns = self._sampled_ns, int(self._sampled.get(0).sum())
        used, lasting = self._sampled_ns - before, set(lasting)
        for pid, read in list(self._clocks.items()):
            self._clocks[pid] = max(read, procfs.cpu_nanoseconds(pid))
            used += self._clocks[pid] - read
            if pid not in lasting:
                del self._clocks[pid]
                self._clocked.delete(pid)
        for pid in list(lasting - self._clocks.keys())[: self._clocked.entries - len(self._clocks)]:
            self._clocks[pid] = procfs.cpu_nanoseconds(pid)
            self._clocked.put(pid, 1)
        return used


class CpuCollector(Collector):
    name = "cpu"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._hz = context.settings.hz
        if self._hz > (limit := perf.max_sample_rate()):
            raise UserError(
                f"--hz {self._hz} is above this kernel's limit of {limit}.",
                "Ask for less, or raise the sysctl kernel.perf_event_max_sample_rate.",
            )
        sampler = context.bpf.load("cpu")
        self._program, self._target_time = sampler.programs["sample_cpu"], _TargetTime(sampler)
        self._interrupt_ns = interrupt_ns()
        self._cpus: list[int] = []
        self._timers: list[int] = []
        self._samples = self._cost_ns = self._review_at = 0
        self._judged = (0, 0)
        self._roots: set[int] = set()
        """The processes that the run began with. Their clocks are read through any exec."""

    def start(self) -> None:
        self.stop()
        self._roots = self._roots or {image.pid for image in self.context.images}
        self._review(time.monotonic_ns())
        self._cpus = perf.online_cpus()
        self._timers = perf.start_timers(self._program, round(1e9 / self._hz), self._cpus)

    def poll(self, now: int) -> None:
        if self._timers and now >= self._review_at:
            self._review(now)

    def tick(self, now: int) -> None:
        self._review(now)
        sink = self.context.sink
        sink.emit(Readings(sink.since_start(now), 0, {"hz": self._hz}))
        hz = self._affordable_rate()
        if self._timers and (hz != self._hz or perf.online_cpus() != self._cpus):
            self._hz = hz
            self.start()

    def stop(self) -> None:
        while self._timers:
            os.close(self._timers.pop())

    def _review(self, now: int) -> None:
        """Tells the budget how much the targets have run, and what the samples took of that."""
        context, self._review_at = self.context, now + _REVIEW_NS
        profile = context.events.profile_ids[self.name]
        self._samples, program_ns = charged(context.bpf.core, profile)
        before, self._cost_ns = self._cost_ns, program_ns + self._samples * self._interrupt_ns
        context.budget.charge(self.name, self._cost_ns - before)
        lasting = (
            image.pid
            for image in (() if context.system_wide else context.images)
            if image.end is None and (image.pid in self._roots or image.start < now - SECOND)
        )
        context.budget.advance(self._target_time.take_ns(lasting))

    def _affordable_rate(self) -> int:
        """A sample weighs its period, so totals stay right when the rate changes."""
        wanted, allowed = self.context.settings.hz, self.context.budget.share_of(self.name)
        samples, nanoseconds = self._samples - self._judged[0], self._cost_ns - self._judged[1]
        if allowed is None or samples < min(_SAMPLES_TO_JUDGE, 2 * self._hz):
            return self._hz
        self._judged = self._samples, self._cost_ns
        seconds_each = nanoseconds / samples / 1e9
        affordable = max(1, min(wanted, int(0.9 * allowed / seconds_each)))
        if seconds_each * self._hz > allowed:
            self.context.sink.notice(
                "cpu.rate",
                f"A sample took {seconds_each * 1e6:.0f} µs, so the rate was lowered to "
                f"{affordable} Hz to stay within --max-overhead. Raise that to keep {wanted} Hz.",
            )
            return affordable
        return affordable if affordable == wanted or affordable > 1.25 * self._hz else self._hz
