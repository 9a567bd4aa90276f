"""Page faults, from the kernel's software events. They show who grows resident memory."""

import os
import time
from typing import NamedTuple

import numpy as np

from ebpfprof.arrays import I64
from ebpfprof.collectors.collector import Collector, Context
from ebpfprof.collectors.settings import Settings
from ebpfprof.kernel import perf
from ebpfprof.kernel.costs import charged

_ENTRY_NS = 600
"""Of a fault that runs the program but takes no stack. A fault leaves the caches cold."""
_COUNTING_NS = 200
"""Of every fault, while the events are open. No period spares it."""
_LONGEST_PERIOD = 127
_REVIEW_NS = 50 * 10**6
_WHOLE = 65536


class _Reading(NamedTuple):
    time: int
    entries: I64
    """For each CPU."""
    cost_ns: int
    """Of the program."""
    faults: int
    basis: float


class FaultCollector(Collector):
    name = "page_faults"

    @classmethod
    def profiles(cls, settings: Settings) -> list[str]:
        return [] if settings.heap == "off" else ["page_faults"]

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._bpf = context.bpf.load("faults")
        self._settings = self._bpf.maps["fault_settings"].view()[0]
        self._events: list[int] = []
        self._links: list[int] = []
        self._cpus: list[int] = []
        self._latest = _Reading(time.monotonic_ns(), np.zeros(1, np.int64), 0, 0, 0)
        self._reviewed = self._ticked = self._latest

    def start(self) -> None:
        self._settings["since"], self._settings["period"] = time.monotonic_ns(), 1
        self._settings["any_number"] = self.context.settings.max_overhead is None
        self._settings["share"] = round(self._share() / 2 * _WHOLE)
        self._reviewed = self._ticked = self._read(time.monotonic_ns())
        settle = self._bpf.programs["settle_faults"]
        self._links.append(settle.attach_to_tracepoint("sched_process_exit"))
        self._open()

    def poll(self, now: int) -> None:
        """Half of what counting leaves goes to walks, and half to running the program at all."""
        if not self._events or now - self._reviewed.time < _REVIEW_NS:
            return
        before, self._reviewed = self._reviewed, self._read(now)
        entries, period = self._reviewed.entries - before.entries, int(self._settings["period"])
        allowance = self._share() * (self._reviewed.basis - before.basis)
        counting = (self._reviewed.faults - before.faults) * _COUNTING_NS
        allowed_ns = max(allowance - counting, allowance / 4, 2) / 2
        faulting_cpus = max(1, int(np.count_nonzero(entries > entries.max() / 4)))
        self._settings["share"] = round(allowed_ns / (now - before.time) / faulting_cpus * _WHOLE)
        if self.context.settings.max_overhead is None:
            return
        # Odd, so that it does not keep step with loops over 2, 4 or 8 pages.
        wanted = min(_LONGEST_PERIOD, int(entries.sum() * period * _ENTRY_NS / allowed_ns) | 1)
        if wanted > period or 2 * wanted < period:
            self._settings["period"] = wanted
            for event in self._events:
                perf.set_period(event, wanted)

    def tick(self, now: int) -> None:
        if now - self._ticked.time > _REVIEW_NS:
            before, self._ticked = self._ticked, self._read(now)
            faults = self._ticked.faults - before.faults
            cost = self._ticked.cost_ns - before.cost_ns + faults * _COUNTING_NS
            self.context.budget.charge(self.name, cost)
        if self._events and perf.online_cpus() != self._cpus:
            self._open()

    def stop(self) -> None:
        for fds in (self._events, self._links):
            while fds:
                os.close(fds.pop())

    def _open(self) -> None:
        while self._events:
            os.close(self._events.pop())
        self._cpus = perf.online_cpus()
        program, period = self._bpf.programs["sample_fault"], int(self._settings["period"])
        # Unlike the event for all faults, these fire once for each that the kernel counts.
        for kind in (perf.MINOR_FAULTS, perf.MAJOR_FAULTS):
            self._events += perf.start_timers(program, period, self._cpus, kind)

    def _share(self) -> float:
        share = self.context.budget.share_of(self.name)
        return 0.2 if share is None else share

    def _read(self, now: int) -> _Reading:
        ids = self.context.unwinder.events.profile_ids
        entries = self._bpf.maps["fault_cpus"].get(0)["entries"].astype(np.int64)
        cost = (
            charged(self.context.bpf.core, ids["page_faults"])[1] + int(entries.sum()) * _ENTRY_NS
        )
        latest = self._latest
        faults = latest.faults + int(
            (entries.sum() - latest.entries.sum()) * self._settings["period"]
        )
        self._latest = _Reading(now, entries, cost, faults, self.context.budget.cpu_ns)
        return self._latest


COLLECTOR = FaultCollector
