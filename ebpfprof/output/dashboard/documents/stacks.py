"""The call tree, in columns. The page derives every graph and table of functions from it."""

import numpy as np

from ebpfprof.output.dashboard.packing import Document
from ebpfprof.output.dashboard.parameters import Parameters
from ebpfprof.recording import query
from ebpfprof.recording.labels import Label
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.tree import CallTree


def document(recording: Recording, selection: Selection, parameters: Parameters) -> Document:
    return columns(query.call_tree(recording, selection))


def label_columns(labels: list[Label]) -> Document:
    function, module, kind, file, line, _ = zip(*labels, strict=True)
    return {"name": function, "module": module, "kind": kind, "file": file, "line": line}


def columns(tree: CallTree) -> Document:
    return {
        "labels": label_columns(tree.labels),
        "parent": tree.parent.astype(np.int32),
        "label": tree.label.astype(np.int32),
        "self": tree.self_weight,
    }
