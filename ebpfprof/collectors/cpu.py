"""CPU samples, from a timer on each CPU.

A timer for each thread would start afresh with every thread, and so miss short ones, and it would
be reprogrammed at each of the target's context switches.
"""

import os

from ebpfprof.collectors.collector import Collector, Context
from ebpfprof.collectors.settings import Settings
from ebpfprof.errors import UserError
from ebpfprof.kernel import perf
from ebpfprof.recording.model import Readings

_SAMPLES_TO_JUDGE = 20


class CpuCollector(Collector):
    name = "cpu"

    @classmethod
    def profiles(cls, settings: Settings) -> list[str]:
        return ["cpu"]

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._hz = context.settings.hz
        if self._hz > (limit := perf.max_sample_rate()):
            raise UserError(
                f"--hz {self._hz} is above this kernel's limit of {limit}.",
                "Ask for less, or raise the sysctl kernel.perf_event_max_sample_rate.",
            )
        self._program = context.bpf.load("cpu").programs["sample_cpu"]
        self._cpus: list[int] = []
        self._timers: list[int] = []
        self._judged = (0, 0)

    def start(self) -> None:
        self.stop()
        self._cpus = perf.online_cpus()
        self._timers = perf.start_timers(self._program, round(1e9 / self._hz), self._cpus)

    def tick(self, now: int) -> None:
        journal = self.context.journal
        journal.emit(Readings(journal.since_start(now), 0, {"hz": self._hz}))
        hz = self._affordable_rate()
        if self._timers and (hz != self._hz or perf.online_cpus() != self._cpus):
            self._hz = hz
            self.start()

    def stop(self) -> None:
        while self._timers:
            os.close(self._timers.pop())

    def _affordable_rate(self) -> int:
        """A sample weighs its period, so totals stay right when the rate changes."""
        budget, wanted = self.context.budget, self.context.settings.hz
        charged = budget.charged(self.context.unwinder.events.profile_ids["cpu"])
        samples, nanoseconds = charged[0] - self._judged[0], charged[1] - self._judged[1]
        if not samples:
            return self._hz
        seconds_each = nanoseconds / samples / 1e9
        budget.spent[self.name] = seconds_each * self._hz
        if samples < _SAMPLES_TO_JUDGE:
            return self._hz
        self._judged = charged
        if (allowed := budget.left_for(self.name)) is None:
            return wanted
        affordable = max(1, min(wanted, int(0.9 * allowed / seconds_each)))
        if budget.spent[self.name] > allowed:
            self.context.journal.notice(
                "cpu.rate",
                f"A sample took {seconds_each * 1e6:.0f} µs, so the rate was lowered to "
                f"{affordable} Hz to stay within --max-overhead. Raise that to keep {wanted} Hz.",
            )
            return affordable
        return affordable if affordable == wanted or affordable > 1.25 * self._hz else self._hz


COLLECTOR = CpuCollector
