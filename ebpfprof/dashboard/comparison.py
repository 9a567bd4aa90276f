"""Two sides of a diff, as trees whose functions match by name, and what changed between them."""

from dataclasses import replace
from functools import cache

from ebpfprof.analysis.diff import Side, compare
from ebpfprof.analysis.matching import stable_label, unchanged_modules
from ebpfprof.dashboard.documents.stacks import columns
from ebpfprof.dashboard.packing import Document
from ebpfprof.dashboard.parameters import SECOND
from ebpfprof.recording import query
from ebpfprof.recording.labels import Label

_PROGRAM = Label("program", kind="process")


def comparison(a: Side, b: Side) -> Document:
    unchanged = unchanged_modules(a.recording, b.recording)
    stable = cache(lambda label: stable_label(label, unchanged))
    trees = [query.call_tree(side.recording, side.selection, stable) for side in (a, b)]
    # Two builds of one program often go by different names.
    processes = [{label for label in tree.labels if label.kind == "process"} for tree in trees]
    renamed = a.recording is not b.recording and not processes[0] & processes[1]

    document: Document = {"verdict": compare(a, b)}
    for name, (recording, selection, _), tree in zip("ab", (a, b), trees, strict=True):
        labels = [
            _PROGRAM if renamed and label.kind == "process" else stable(label)
            for label in tree.labels
        ]
        end = recording.duration_ns if selection.end_ns is None else selection.end_ns
        document[name] = {
            "file": recording.path.name,
            "stacks": columns(replace(tree, labels=labels)),
            "seconds": max(min(end, recording.duration_ns) - (selection.start_ns or 0), 0) / SECOND,
            "samples": sum(total.count for total in query.thread_totals(recording, selection)),
        }
    return document
