"""Finds the code behind garbage collections."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ebpfprof.analysis.heap import sites
from ebpfprof.common import text
from ebpfprof.common.runtimes import any_runtime
from ebpfprof.common.units import MILLISECOND
from ebpfprof.recording import query
from ebpfprof.recording.gc import GcSummary, Generation, Pause, across_runs
from ebpfprof.recording.labels import Label
from ebpfprof.recording.merge import merged_tree, same_function
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection

CLASSES = "[classes]"

# Where the program's own frames are native, the collector's are known by their names.
_RUNTIME_FUNCTION = any_runtime(lambda each: each.frames.functions, "_start$|__(libc_)?start")
_RUNTIME_MODULE = any_runtime(lambda each: each.frames.modules, r"libc\.so")
_RUNTIME_FILE = any_runtime(lambda each: each.frames.files)
_PROGRAM_FILE = any_runtime(lambda each: each.frames.program_files)
_JIT_STUB = any_runtime(lambda each: each.frames.stubs)
_NO_FRAME = Label("[runtime]", kind="unmeasured")
_LIGHTEST_STACKS = Label("[other]", kind="unmeasured")
_MOST_STACKS = 2000
_FULL_COVERAGE = 0.99

place = sites.place


class Fate(NamedTuple):
    """Of the sampled bytes from one line, at their first collection."""

    site: Label
    died: int
    survived: int

    @property
    def survival(self) -> float:
        return self.survived / (self.died + self.survived)


def summaries(recording: Recording) -> list[GcSummary]:
    """Those that paused longest first."""
    found = recording.facts(GcSummary).values()
    joined = across_runs(map(_without_growth, found), recording.lineage.latest)
    return sorted(joined, key=lambda summary: -summary.paused_ns)


def _without_growth(summary: GcSummary) -> GcSummary:
    """Older recordings blame CPython's growth on whatever crossed the collector's threshold."""
    if summary.allocation != "Net growth in containers":
        return summary
    return msgspec.structs.replace(summary, allocated_bytes=None, allocated_objects=None)


def figures(summary: GcSummary, number: int, generation: Generation) -> dict[str, Any]:
    """An entry of `gc` in `report --json`."""
    return {
        "pid": summary.pid,
        "runtime": summary.runtime,
        "generation": number,
        "name": generation.name,
        "count": generation.collections,
        "pauses": generation.pauses,
        "pause_ns": generation.pause_ns,
        "p50_pause_ns": generation.percentile(0.5),
        "p99_pause_ns": generation.percentile(0.99),
        "max_pause_ns": generation.max_pause_ns or 0,
        "wall_share": summary.share(generation.paused_ns),
        "coverage": summary.coverage,
        "reclaimed_bytes": generation.reclaimed_bytes,
        "reclaimed_objects": generation.reclaimed_objects,
    }


def windowed(summary: GcSummary) -> bool:
    return summary.armed_ns < _FULL_COVERAGE * (summary.watched_ns - summary.late_ns)


def caveat(summary: GcSummary) -> str | None:
    """What the reader must know if some collections went unseen."""
    if windowed(summary):
        return (
            "Collections were too frequent to watch within --max-overhead. These are the ones in"
            f" {text.percent(summary.coverage)} of the time; a longer pause may have been missed."
            " --max-overhead off sees every one."
        )
    if summary.late_ns:
        return f"Its first {text.duration(summary.late_ns)} passed before it was probed."
    return None


def allocation_profile(summary: GcSummary) -> str:
    return "managed_space" if summary.allocated_bytes else "managed_objects"


def allocations(
    recording: Recording, summary: GcSummary, within: Selection | None = None
) -> tuple[Counter[Label], Counter[str], int]:
    """As `heaviest`. It is empty for a runtime whose allocation is not known."""
    if summary.allocated_bytes is summary.allocated_objects is None:
        return Counter(), Counter(), 0
    return heaviest(recording, allocation_profile(summary), summary.pid, within)


def fates(recording: Recording, summary: GcSummary) -> list[Fate]:
    """The heaviest first; none unless the runtime tells."""
    died, survived = (
        heaviest(recording, profile, summary.pid)[0]
        for profile in ("managed_died", "managed_survived")
    )
    lines = (line for line, _ in (died + survived).most_common() if line.is_code)
    return [Fate(line, died[line], survived[line]) for line in lines]


def program_frames(path: Sequence[Label]) -> list[Label]:
    """The frames of a path from the root, without those of the runtime, innermost first."""
    frames = [label for label in reversed(path) if label.is_code and label.module != CLASSES]
    frames = [
        label
        for label in frames
        if not (_JIT_STUB.match(label.function) or _RUNTIME_FILE.search(label.file or ""))
    ]
    if managed := [label for label in frames if label.kind == "managed" and label.named]:
        return managed
    return [label for label in frames if not _is_runtime(label)]


def _is_runtime(label: Label) -> bool:
    """A program in Go or OCaml may well be called `node`."""
    by_module = _RUNTIME_MODULE.match(label.module) and not _PROGRAM_FILE.search(label.file or "")
    return bool(by_module or _RUNTIME_FUNCTION.match(label.function))


def around(pause: Pause) -> tuple[int, int]:
    """The millisecond in which `gc_pause` has it."""
    start = pause.start_ns // MILLISECOND * MILLISECOND
    return start, start + MILLISECOND


def trigger_of(recording: Recording, pid: int, pause: Pause) -> list[Label]:
    """The program's frames, innermost first and recursion once; none if the pause has no stack."""
    start, end = around(pause)
    selection = Selection("gc_pause", (pid,), start_ns=start, end_ns=end, lines=True)
    rows = query.events(recording, selection)
    if not len(matches := np.flatnonzero(rows.weights == pause.weight)):
        return []
    tree, nodes = merged_tree(recording, selection, rows.take(matches[:1]), same_function)
    frames = program_frames(tree.path(int(nodes[0])))
    return [next(calls) for _, calls in groupby(frames, lambda frame: frame.function)]


def heaviest(
    recording: Recording, profile: str, pid: int, within: Selection | None = None
) -> tuple[Counter[Label], Counter[str], int]:
    """A profile's weight by the program's innermost line and by class, and all of it."""
    selection = (within or Selection())._replace(profile=profile, pids=(pid,), lines=True)
    tree = query.call_tree(recording, selection)
    lines: Counter[Label] = Counter()
    classes: Counter[str] = Counter()
    for node in np.argsort(tree.self_weight)[::-1][:_MOST_STACKS].tolist():
        if (weight := int(tree.self_weight[node])) <= 0:
            break
        path = tree.path(node)
        unmeasured = (label for label in path if label.kind == "unmeasured")
        lines[next(chain(program_frames(path), unmeasured), _NO_FRAME)] += weight
        if path[-1].module == CLASSES:
            classes[path[-1].function.removeprefix("new ")] += weight
    total = int(tree.total[0])
    if total > lines.total():
        lines[_LIGHTEST_STACKS] += total - lines.total()
    return lines, classes, total
