"""Two sides of a diff, as trees whose functions match by name, and what changed between them."""

from dataclasses import replace

import numpy as np

from ebpfprof.analysis.diff import Comparison, Side, compare, matched
from ebpfprof.analysis.matching import Matching
from ebpfprof.common.units import SECOND
from ebpfprof.output.dashboard.documents.profile import label_columns, stack_columns
from ebpfprof.output.dashboard.packing import Document
from ebpfprof.output.report.comparison import remarks
from ebpfprof.recording import query
from ebpfprof.recording.labels import ALL, Label
from ebpfprof.recording.reader import Recording

_PROGRAM = Label("program", kind="process")


def comparison(a: Side, b: Side, verdict: Comparison | None = None) -> Document:
    verdict, matching = verdict or compare(a, b), Matching(a.recording, b.recording)
    stable, (a, b) = matching.label, matched(matching, a, b)
    trees = [query.call_tree(side.recording, side.selection, stable) for side in (a, b)]
    # Two builds of one program often go by different names.
    processes = [{label for label in tree.labels if label.kind == "process"} for tree in trees]
    renamed = a.recording is not b.recording and not processes[0] & processes[1]

    document: Document = {"verdict": verdict, "remarks": remarks(verdict)}
    for name, side, tree in zip("ab", (a, b), trees, strict=True):
        labels = [
            _PROGRAM if renamed and label.kind == "process" else stable(label)
            for label in tree.labels
        ]
        totals = query.thread_totals(side.recording, side.selection)
        start, end = side.recording.span(side.selection)
        document[name] = {
            "file": side.recording.path.name,
            "stacks": stack_columns(replace(tree, labels=labels)),
            "seconds": side.seconds,
            "ops": side.ops,
            "from": start / SECOND,
            "to": end / SECOND,
            "samples": sum(total.count for total in totals),
        }
    return document


def matched_labels(recording: Recording, labels: list[Label]) -> Document:
    """What a comparison of two ranges makes of these labels, and the new index of each."""
    stable = Matching(recording, recording).label
    distinct = [ALL, *sorted(dict.fromkeys(map(stable, labels[1:])), key=lambda one: one.function)]
    index = {label: at for at, label in enumerate(distinct)}
    return {
        "labels": label_columns(distinct),
        "label": np.array([index[stable(label)] for label in labels], np.int32),
    }
