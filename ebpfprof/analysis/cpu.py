"""Where the CPU time went: by function, by module and by process."""

from collections import Counter
from functools import cached_property

import msgspec

from ebpfprof.analysis.hotspots import Hotspot, hotspots
from ebpfprof.common.units import SECOND
from ebpfprof.recording import query
from ebpfprof.recording.model import ModuleKind
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.tree import CallTree

_HOTSPOTS = 12
_MOST_FUNCTIONS = 50


class FunctionTime(msgspec.Struct):
    function: str
    module: str | None
    file: str | None
    self_ns: int
    total_ns: int


class ModuleTime(msgspec.Struct):
    module: str
    path: str
    self_ns: int
    unnamed_ns: int


class ProcessTime(msgspec.Struct):
    pid: int
    name: str
    labels: dict[str, str]
    cpu_ns: int
    samples: int


class CpuSummary(msgspec.Struct):
    samples: int
    complete: int
    truncated: dict[str, int]
    lost: int
    named: float | None
    seconds: float
    cores: float | None
    functions: list[FunctionTime]
    modules: list[ModuleTime]


class Cpu:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    @cached_property
    def health(self) -> query.Health:
        return query.health(self._recording, Selection())

    @cached_property
    def tree(self) -> CallTree:
        return query.call_tree(self._recording, Selection())

    @cached_property
    def hotspots(self) -> list[Hotspot]:
        return hotspots(self.tree, _HOTSPOTS)

    @cached_property
    def processes(self) -> list[ProcessTime]:
        """The busiest come first, and those without a sample last."""
        recording = self._recording
        totals = {t.process.id: t for t in query.process_totals(recording, Selection())}
        for process in recording.processes.values():
            if recording.lineage.latest(process.id) == process.id:
                totals.setdefault(process.id, query.ProcessTotal(process, 0, 0))
        return [ProcessTime(p.pid, p.name, p.labels, ns, n) for p, ns, n in totals.values()]

    @property
    def cores(self) -> float | None:
        duration = self._recording.recorded_ns
        return self.health.weight / duration if duration else None

    @property
    def by_kind(self) -> dict[str, int]:
        """The time by the kind of module that was running."""
        weights = {kind.value: 0 for kind in ModuleKind}
        for module, weight, _ in self.health.modules:
            weights[module.kind] += weight
        return weights | {"unknown": self.health.weight - sum(weights.values())}

    @property
    def by_library(self) -> Counter[str]:
        """The time by the name of the module that was running, without `.so` and its version."""
        weights = Counter[str]()
        for module, weight, _ in self.health.modules:
            weights[module.name.partition(".so")[0]] += weight
        return weights

    def share(self, weight: int) -> float:
        return weight / max(self.health.weight, 1)

    def summary(self) -> CpuSummary:
        health = self.health
        functions = [
            FunctionTime(label.text, label.module or None, label.file, own, total)
            for label, own, total in self.tree.functions()[:_MOST_FUNCTIONS]
        ]
        modules = [ModuleTime(m.name, m.path, own, unnamed) for m, own, unnamed in health.modules]
        quality = health.samples, health.complete, health.truncated, health.lost, health.named
        return CpuSummary(*quality, health.weight / SECOND, self.cores, functions, modules)
