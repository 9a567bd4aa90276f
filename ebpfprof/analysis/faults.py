"""The page faults of a recording, and the functions that took them."""

from functools import cached_property

import msgspec

from ebpfprof.common.units import SECOND
from ebpfprof.recording import query
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.tree import CallTree

_MOST_FUNCTIONS = 20


class FunctionFaults(msgspec.Struct):
    function: str
    module: str | None
    self: int
    total: int


class FaultSummary(msgspec.Struct):
    count: int
    skipped: int
    functions: list[FunctionFaults]


class PageFaults:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self.collected = "page_faults" in recording.run.profiles

    @cached_property
    def count(self) -> int:
        return query.total_weight(self._recording, "page_faults")

    @cached_property
    def tree(self) -> CallTree:
        return query.call_tree(self._recording, Selection("page_faults"))

    @property
    def per_second(self) -> float:
        return self.count * SECOND / max(1, self._recording.recorded_in(Selection("page_faults")))

    def summary(self) -> FaultSummary:
        costs = self.tree.functions()
        functions = [
            FunctionFaults(label.text, label.module or None, own, total)
            for label, own, total in costs[:_MOST_FUNCTIONS]
        ]
        skipped = sum(cost.self_weight for cost in costs if cost.label.text == "[skipped]")
        return FaultSummary(self.count, skipped, functions)
