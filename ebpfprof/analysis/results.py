"""The result of each topic for one recording. The report, its JSON and the metrics render these.

A result is computed when it is first read, so a scrape does not pay for the report's call trees.
"""

from functools import cached_property

import msgspec

from ebpfprof.analysis.calls import Calls
from ebpfprof.analysis.cpu import Cpu
from ebpfprof.analysis.exits import Exit, exits
from ebpfprof.analysis.faults import PageFaults
from ebpfprof.analysis.gc import Gc
from ebpfprof.analysis.heap.leaks import Leak
from ebpfprof.analysis.heap.lines import HeapLines
from ebpfprof.analysis.heap.usage import Heap
from ebpfprof.analysis.memory.leaks import find_leaks
from ebpfprof.analysis.memory.snapshots import Snapshots
from ebpfprof.analysis.overhead import overhead
from ebpfprof.analysis.pools import Pool, pools
from ebpfprof.analysis.waiting.locks import Locks
from ebpfprof.analysis.waiting.waits import Waiting
from ebpfprof.recording.facts import DetectedRuntime
from ebpfprof.recording.reader import Recording


class RuntimeStatus(msgspec.Struct):
    pid: int
    runtime: str
    version: str | None
    observed: bool
    reason: str | None
    """Why its frames or its collections were not observed."""


class Results:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.cpu = Cpu(recording)
        self.heap = Heap(recording)
        self.heap_lines = HeapLines(self.heap)
        self.snapshots = Snapshots(recording)
        self.faults = PageFaults(recording)
        self.gc = Gc(recording)
        self.waiting = Waiting(recording)
        self.locks = Locks(recording, self.heap)
        self.calls = Calls(recording)

    @cached_property
    def leaks(self) -> list[Leak]:
        return find_leaks(self.heap, self.snapshots)

    @cached_property
    def exits(self) -> list[Exit]:
        return exits(self.recording)

    @cached_property
    def pools(self) -> list[Pool]:
        return pools(self.recording)

    @cached_property
    def overhead(self) -> float | None:
        return overhead(self.recording)

    @cached_property
    def runtimes(self) -> list[RuntimeStatus]:
        """A process that lived through several of a daemon's runs is listed once."""
        latest = {}
        for fact in self.recording.facts(DetectedRuntime).values():
            reason = " ".join(fact.problems.values()) or None
            status = RuntimeStatus(fact.pid, fact.runtime, fact.version, not fact.problems, reason)
            latest[self.recording.lineage.latest(fact.process), fact.runtime] = status
        return list(latest.values())
