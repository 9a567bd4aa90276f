"""Two sides of a diff, as trees whose functions match by name, and what changed between them."""

from dataclasses import replace

import numpy as np
from msgspec import Struct

from ebpfprof.analysis.diff import Comparison, Side, compare, matched
from ebpfprof.analysis.matching import Matching
from ebpfprof.common.arrays import I32
from ebpfprof.common.units import SECOND
from ebpfprof.output.dashboard.documents.overview import Range
from ebpfprof.output.dashboard.documents.profile import LabelColumns, StackColumns
from ebpfprof.output.report.comparison import remarks
from ebpfprof.recording import query
from ebpfprof.recording.labels import ALL, Label
from ebpfprof.recording.reader import Recording

_PROGRAM = Label("program", kind="process")


class DiffSide(Range):
    file: str
    stacks: StackColumns
    seconds: float
    """The part of the range in which the profile was recorded."""
    ops: float | None
    samples: int


class Diff(Struct):
    verdict: Comparison
    remarks: list[str]
    a: DiffSide
    b: DiffSide


class MatchedLabels(Struct):
    """What a comparison of two ranges makes of a tree's labels, and the new index of each."""

    labels: LabelColumns
    label: I32


def comparison(a: Side, b: Side, verdict: Comparison | None = None) -> Diff:
    verdict, matching = verdict or compare(a, b), Matching(a.recording, b.recording)
    stable, (a, b) = matching.label, matched(matching, a, b)
    trees = [query.call_tree(side.recording, side.selection, stable) for side in (a, b)]
    # Two builds of one program often go by different names.
    processes = [{label for label in tree.labels if label.kind == "process"} for tree in trees]
    renamed = a.recording is not b.recording and not processes[0] & processes[1]

    sides = []
    for side, tree in zip((a, b), trees, strict=True):
        labels = [
            _PROGRAM if renamed and label.kind == "process" else stable(label)
            for label in tree.labels
        ]
        samples = sum(total.count for total in query.thread_totals(side.recording, side.selection))
        start, end = (time / SECOND for time in side.recording.span(side.selection))
        file, stacks = side.recording.path.name, StackColumns.of(replace(tree, labels=labels))
        sides.append(DiffSide(start, end, file, stacks, side.seconds, side.ops, samples))
    return Diff(verdict, list(remarks(verdict)), *sides)


def matched_labels(recording: Recording, labels: list[Label]) -> MatchedLabels:
    stable = Matching(recording, recording).label
    distinct = [ALL, *sorted(dict.fromkeys(map(stable, labels[1:])), key=lambda one: one.function)]
    index = {label: at for at, label in enumerate(distinct)}
    indexes = np.array([index[stable(label)] for label in labels], np.int32)
    return MatchedLabels(LabelColumns.of(distinct), indexes)
