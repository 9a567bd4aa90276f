"""The selected profile as a call tree and as a timeline."""

import numpy as np
from msgspec import Struct

from ebpfprof.common.arrays import I32, I64
from ebpfprof.common.units import SECOND
from ebpfprof.output.dashboard.parameters import Parameters, nanoseconds
from ebpfprof.recording import query
from ebpfprof.recording.labels import Label
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.tree import CallTree


class LabelColumns(Struct):
    name: list[str]
    module: list[str]
    kind: list[str]
    file: list[str | None]
    line: list[int | None]

    @staticmethod
    def of(labels: list[Label]) -> "LabelColumns":
        function, module, kind, file, line, _ = map(list, zip(*labels, strict=True))
        return LabelColumns(function, module, kind, file, line)


class StackColumns(Struct):
    """A call tree. The page derives every graph and every table of functions from it."""

    labels: LabelColumns
    parent: I32
    label: I32
    self: I64

    @staticmethod
    def of(tree: CallTree) -> "StackColumns":
        parent, label = tree.parent.astype(np.int32), tree.label.astype(np.int32)
        return StackColumns(LabelColumns.of(tree.labels), parent, label, tree.self_weight)


class Timeline(Struct):
    start_s: float
    bucket_s: float
    weights: I64


def stacks(recording: Recording, selection: Selection, _: Parameters) -> StackColumns:
    return StackColumns.of(query.call_tree(recording, selection))


def timeline(recording: Recording, selection: Selection, parameters: Parameters) -> Timeline:
    """The profile's weight in buckets of time, `bucket` seconds wide."""
    histogram = query.histogram(recording, selection, nanoseconds(parameters, "bucket") or SECOND)
    return Timeline(histogram.start_ns / SECOND, histogram.bucket_ns / SECOND, histogram.weights)
