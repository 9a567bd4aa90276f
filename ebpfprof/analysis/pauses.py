"""Finds the lines that trigger garbage collections, and those that allocate managed memory."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.common.runtimes import any_runtime
from ebpfprof.common.units import MILLISECOND
from ebpfprof.recording import query
from ebpfprof.recording.gc import GcSummary, Pause
from ebpfprof.recording.labels import Label
from ebpfprof.recording.merge import merged_tree, same_function
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.tree import CallTree

CLASSES = "[classes]"

# Where the program's own frames are native, the collector's are known by their names.
_RUNTIME_FUNCTION = any_runtime(lambda each: each.frames.functions, "_start$|__(libc_)?start")
_RUNTIME_MODULE = any_runtime(lambda each: each.frames.modules, r"libc\.so")
_RUNTIME_FILE = any_runtime(lambda each: each.frames.files)
_PROGRAM_FILE = any_runtime(lambda each: each.frames.program_files)
_JIT_STUB = any_runtime(lambda each: each.frames.stubs)
_NO_FRAME = Label("[runtime]", kind="unmeasured")
_RUNTIME, _UNMEASURED, _NATIVE, _MANAGED = range(4)
"""How well a frame tells the user where a collection or an allocation came from."""


def allocation_profile(summary: GcSummary) -> str:
    return "managed_space" if summary.allocated_bytes else "managed_objects"


def allocations(
    recording: Recording, summary: GcSummary, within: Selection | None = None
) -> tuple[Counter[Label], Counter[str], int]:
    """`heaviest` for managed allocation. It is empty if that is not known for the runtime."""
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
    best = max([_NATIVE, *map(_rank, path)])
    return [label for label in reversed(path) if _rank(label) == best]


def blamed_lines(tree: CallTree, nodes: I64) -> list[Label]:
    """For each of these stacks, the program's innermost frame, or what stands in for one."""
    ranks = tree.of_labels(_rank)
    best = tree.best_above(ranks)[nodes]
    labels = np.where(ranks[best] == _RUNTIME, -1, tree.label[best]).tolist()
    return [_NO_FRAME if label < 0 else tree.labels[label] for label in labels]


def allocated_class(leaf: Label) -> str | None:
    return leaf.function.removeprefix("new ") if leaf.module == CLASSES else None


def _rank(label: Label) -> int:
    file = label.file or ""
    if not label.is_code:
        return _UNMEASURED if label.kind == "unmeasured" else _RUNTIME
    if label.module == CLASSES or _JIT_STUB.match(label.function) or _RUNTIME_FILE.search(file):
        return _RUNTIME
    if label.kind == "managed" and label.named:
        return _MANAGED
    # A compiled program may have the same file name as a runtime.
    by_module = _RUNTIME_MODULE.match(label.module) and not _PROGRAM_FILE.search(file)
    return _RUNTIME if by_module or _RUNTIME_FUNCTION.match(label.function) else _NATIVE


def millisecond_of(pause: Pause) -> tuple[int, int]:
    """The start and end of the millisecond in which the profile `gc_pause` has its event."""
    start = pause.start_ns // MILLISECOND * MILLISECOND
    return start, start + MILLISECOND


def trigger_of(recording: Recording, pid: int, pause: Pause) -> list[Label]:
    """The program's frames, innermost first and recursion once; none if the pause has no stack."""
    start, end = millisecond_of(pause)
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
    nodes = np.argsort(tree.self_weight)[::-1][: np.count_nonzero(tree.self_weight > 0)]
    for node, line in zip(nodes.tolist(), blamed_lines(tree, nodes), strict=True):
        lines[line] += (weight := int(tree.self_weight[node]))
        if name := allocated_class(tree.labels[tree.label[node]]):
            classes[name] += weight
    return lines, classes, int(tree.total[0])
