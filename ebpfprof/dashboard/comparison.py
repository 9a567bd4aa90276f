"""Two sides of a diff, as trees whose functions match by name, and what changed between them."""

from dataclasses import replace

from ebpfprof.analysis.diff import Comparison, Side, compare, matched
from ebpfprof.analysis.matching import Matching
from ebpfprof.dashboard.documents.stacks import columns
from ebpfprof.dashboard.packing import Document
from ebpfprof.recording import query
from ebpfprof.recording.labels import Label
from ebpfprof.recording.schema import SECOND
from ebpfprof.report.comparison import remarks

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
        document[name] = {
            "file": side.recording.path.name,
            "stacks": columns(replace(tree, labels=labels)),
            "seconds": side.seconds,
            "ops": side.ops,
            "from": (side.selection.start_ns or 0) / SECOND,
            "samples": sum(total.count for total in totals),
        }
    return document
