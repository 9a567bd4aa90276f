"""Finds the code behind garbage collections."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, groupby

import numpy as np

from ebpfprof.common.runtimes import any_runtime
from ebpfprof.common.units import MILLISECOND
from ebpfprof.recording import query
from ebpfprof.recording.gc import GcSummary, Pause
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


def allocation_profile(summary: GcSummary) -> str:
    return "managed_space" if summary.allocated_bytes else "managed_objects"


def allocations(
    recording: Recording, summary: GcSummary, within: Selection | None = None
) -> tuple[Counter[Label], Counter[str], int]:
    """As `heaviest`. It is empty for a runtime whose allocation is not known."""
    if summary.allocated_bytes is summary.allocated_objects is None:
        return Counter(), Counter(), 0
    return heaviest(recording, allocation_profile(summary), summary.pid, within)


def survival(recording: Recording, summary: GcSummary) -> dict[Label, float]:
    """The share of each line's sampled bytes that survived their first collection.

    The line that allocated most comes first. It is empty unless the runtime reports survivors.
    """
    died, survived = (
        heaviest(recording, profile, summary.pid)[0]
        for profile in ("managed_died", "managed_survived")
    )
    sampled = (died + survived).most_common()
    return {line: survived[line] / total for line, total in sampled if line.is_code}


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
