"""The top level of `report --json`. Scripts rely on every key: see docs/report.md."""

import msgspec

from ebpfprof.analysis.calls import CallFigures
from ebpfprof.analysis.cpu import CpuSummary, ProcessTime
from ebpfprof.analysis.exits import Exit
from ebpfprof.analysis.faults import FaultSummary
from ebpfprof.analysis.gc import GenerationFigures, ManagedHeap, Survival
from ebpfprof.analysis.heap.leaks import LeakVerdict, verdicts
from ebpfprof.analysis.heap.lines import HeapMode
from ebpfprof.analysis.memory.contents import MemoryContents
from ebpfprof.analysis.pools import Pool
from ebpfprof.analysis.results import Results, RuntimeStatus
from ebpfprof.analysis.waiting.locks import LockSummary
from ebpfprof.analysis.waiting.waits import WaitSummary
from ebpfprof.common.units import SECOND
from ebpfprof.output.report.section import Finding
from ebpfprof.recording.model import Host, RunSettings


class RecordingGap(msgspec.Struct):
    start_s: float
    end_s: float


class ReportDocument(msgspec.Struct):
    duration_s: float
    gaps: list[RecordingGap]
    finished: bool
    started_unix_s: float
    command: str
    settings: RunSettings
    host: Host
    profiles: list[str]
    overhead: float | None
    profiler: dict[str, float]
    heap: HeapMode
    leaks: list[LeakVerdict]
    memory: list[MemoryContents]
    exits: list[Exit]
    runtimes: list[RuntimeStatus]
    gc: list[GenerationFigures]
    cpu: CpuSummary
    processes: list[ProcessTime]
    waiting: WaitSummary | None
    locks: LockSummary | None
    survival: list[Survival]
    managed_heaps: list[ManagedHeap]
    pools: list[Pool]
    page_faults: FaultSummary | None
    calls: list[CallFigures]
    findings: list[Finding]
    notices: list[str]


def report_document(
    results: Results, findings: list[Finding], notices: list[str]
) -> ReportDocument:
    recording, run = results.recording, results.recording.run
    return ReportDocument(
        duration_s=recording.recorded_ns / SECOND,
        gaps=[RecordingGap(start / SECOND, end / SECOND) for start, end in recording.gaps()],
        finished=recording.finished,
        started_unix_s=run.started_unix_ns / SECOND,
        command=run.command,
        settings=run.settings,
        host=run.host,
        profiles=run.profiles,
        overhead=results.overhead,
        profiler=recording.latest_readings(),
        heap=results.heap_lines.summary() if results.heap.collected else HeapMode(),
        leaks=verdicts(results.leaks),
        memory=results.snapshots.contents,
        exits=results.exits,
        runtimes=results.runtimes,
        gc=results.gc.generations(),
        cpu=results.cpu.summary(),
        processes=results.cpu.processes,
        waiting=results.waiting.summary() if results.waiting.recorded else None,
        locks=results.locks.summary() if results.locks.recorded else None,
        survival=results.gc.survival(),
        managed_heaps=results.gc.heaps(),
        pools=results.pools,
        page_faults=results.faults.summary() if results.faults.collected else None,
        calls=results.calls.threads,
        findings=findings,
        notices=notices,
    )
