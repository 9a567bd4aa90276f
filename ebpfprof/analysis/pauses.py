"""Finds the code behind garbage collections."""

import re
from collections import Counter
from collections.abc import Sequence

import msgspec
import numpy as np

from ebpfprof.recording import query
from ebpfprof.recording.gc import GcSummary, Pause
from ebpfprof.recording.labels import Label
from ebpfprof.recording.merge import merged_tree, same_function
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.schema import MILLISECOND
from ebpfprof.recording.selection import Selection

CLASSES = "[classes]"

# Where the program's own frames are native, the collector's are known by their names.
_RUNTIME_FUNCTION = re.compile(
    r"caml_|GC_|runtime\.|libgc\.so|\w+_slice$|do_compaction$|_+(libc_)?start"
)
_RUNTIME_FILE = re.compile(r"(^|/)runtime/[^/]+\.[chS]$")
_MOST_STACKS = 2000


def summaries(recording: Recording) -> list[GcSummary]:
    """Those that paused longest first."""
    found = [msgspec.convert(fact, GcSummary) for fact in recording.facts("gc").values()]
    return sorted(found, key=lambda summary: -summary.paused_ns)


def program_frames(path: Sequence[Label]) -> list[Label]:
    """The frames of a path from the root, without those of the runtime, innermost first."""
    frames = [label for label in reversed(path) if label.is_code and label.module != CLASSES]
    if managed := [label for label in frames if label.kind == "managed" and label.named]:
        return managed
    own = [
        label
        for label in frames
        if not (_RUNTIME_FUNCTION.match(label.function) or _RUNTIME_FILE.search(label.file or ""))
        and not label.module.startswith("libgc.so")
    ]
    return own or frames


def place(label: Label) -> str:
    """Such as `build_tree app.py:8`."""
    if label.file and label.line:
        return f"{label.function} {label.file.rpartition('/')[2]}:{label.line}"
    return label.function


def around(pause: Pause) -> tuple[int, int]:
    """The millisecond in which `gc_pause` has it."""
    start = pause.start_ns // MILLISECOND * MILLISECOND
    return start, start + MILLISECOND


def trigger_of(recording: Recording, pid: int, pause: Pause) -> list[Label]:
    """The program's frames, innermost first; none if the pause has no stack."""
    start, end = around(pause)
    selection = Selection("gc_pause", (pid,), start_ns=start, end_ns=end, lines=True)
    rows = query.events(recording, selection)
    if not len(matches := np.flatnonzero(rows.weights == pause.weight)):
        return []
    tree, nodes = merged_tree(recording, selection, rows.take(matches[:1]), same_function)
    return program_frames(tree.path(int(nodes[0])))


def heaviest(
    recording: Recording, profile: str, pid: int
) -> tuple[Counter[Label], Counter[str], int]:
    """A profile's weight by the program's innermost line and by class, and all of it."""
    tree = query.call_tree(recording, Selection(profile, (pid,), lines=True))
    lines: Counter[Label] = Counter()
    classes: Counter[str] = Counter()
    for node in np.argsort(tree.self_weight)[::-1][:_MOST_STACKS].tolist():
        if (weight := int(tree.self_weight[node])) <= 0:
            break
        path = tree.path(node)
        lines[(program_frames(path) or path[-1:])[0]] += weight
        if path[-1].module == CLASSES:
            classes[path[-1].function.removeprefix("new ")] += weight
    return lines, classes, int(tree.total[0])
