"""For each finding, the state of the page that shows its figure."""

from ebpfprof.analysis import pauses
from ebpfprof.analysis.results import Results
from ebpfprof.common.units import MILLISECOND
from ebpfprof.output.report.section import Finding
from ebpfprof.recording.labels import Label
from ebpfprof.recording.model import ModuleKind

State = dict[str, str | int | float | None]
"""As in the fragment of the page's URL. What is left out has its default."""


def evidence(results: Results, finding: Finding) -> State:
    state: State = {"profile": finding.profile, "pid": finding.pid}
    site = Label(finding.function or "", file=finding.file, line=finding.line).location
    match finding.profile:
        case "inuse_space":
            return state | {"view": "memory", "pid": None, "site": f"{finding.pid} {site}"}
        case "held_space":
            return {"view": "memory", "site": f"{finding.pid} {site}"}
        case "alloc_space":
            return state | {"view": "memory", "caller": site}
        case "gc_pause":
            return state | _collections(results, finding)
    return state | _stacks(results, finding)


def _stacks(results: Results, finding: Finding) -> State:
    state: State = {"view": "flame", "thread": finding.tid}
    if finding.function:
        # A native function is known by its module, since its code can come from several files.
        native = {m.name for m, _ in results.recording.modules() if m.kind != ModuleKind.MANAGED}
        home = finding.module if finding.module in native else finding.file or finding.module
        state |= {"view": "functions", "fn": finding.function + (f"@{home}" if home else "")}
    if finding.start_ns is not None and finding.end_ns is not None:
        # Events are timed to the millisecond, rounded down.
        state["from"] = finding.start_ns // MILLISECOND / 1000
        state["to"] = -(-finding.end_ns // MILLISECOND) / 1000
    return state


def _collections(results: Results, finding: Finding) -> State:
    """One pause's stack, if it has one; else the runtime's figures."""
    candidates = [
        (pause.ns, summary.pid, results.gc.names[summary.process, summary.runtime])
        for summary in results.gc.summaries
        for generation in summary.generations
        for pause in generation.longest
        if pauses.millisecond_of(pause) == (finding.start_ns, finding.end_ns)
    ]
    if not candidates:
        return {"view": "gc"}
    _, pid, runtime = max(candidates)
    if finding.function:
        return _stacks(results, finding) | {"pid": pid}
    return {"view": "gc", "pid": pid, "runtime": runtime}
