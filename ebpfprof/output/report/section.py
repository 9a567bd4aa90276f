"""What a part of the report can contribute. A module of `sections` names its class `SECTION`."""

from enum import IntEnum
from functools import cached_property
from typing import Any, ClassVar

import msgspec

from ebpfprof.analysis.heap.usage import Heap
from ebpfprof.output.report.layout import Line
from ebpfprof.output.report.table import Column
from ebpfprof.recording import query
from ebpfprof.recording.labels import Label
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.tree import CallTree


class Severity(IntEnum):
    INFO = 0
    WARNING = 1
    PROBLEM = 2


class Finding(msgspec.Struct, frozen=True):
    """A sentence in plain words, and where to look for its evidence."""

    text: str
    profile: str
    function: str | None = None
    start_ns: int | None = None
    end_ns: int | None = None
    severity: Severity = Severity.INFO
    tid: int | None = None
    pid: int | None = None
    module: str | None = None
    file: str | None = None
    line: int | None = None


def source_of(label: Label) -> dict[str, Any]:
    """A place in the code, as every part of `report --json` spells it."""
    return {"function": label.function, "file": label.file, "line": label.line}


class Subject:
    """A recording, with the answers that several sections need worked out once."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording

    @cached_property
    def cpu_health(self) -> query.Health:
        return query.health(self.recording, Selection())

    @cached_property
    def cpu_tree(self) -> CallTree:
        return query.call_tree(self.recording, Selection())

    @cached_property
    def heap(self) -> Heap:
        return Heap(self.recording)

    @cached_property
    def readings(self) -> dict[str, float]:
        """The profiler's latest about itself."""
        return self.recording.latest_readings()


class Section:
    """Override what there is something to say for. One without lines is left out of the text."""

    title: ClassVar[str]
    """At most six capitals, for the margin."""
    order: ClassVar[int]

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.recording = subject.recording

    @property
    def leads(self) -> bool:
        """It is what the user asked for, so it comes first."""
        return False

    def lines(self, width: int) -> list[Line]:
        return []

    def document(self) -> dict[str, Any]:
        """Top-level keys of `report --json`."""
        return {}

    def findings(self) -> list[Finding]:
        return []

    def trust(self) -> list[str]:
        """Short phrases for the line that says how far the figures can be trusted."""
        return []

    def notices(self) -> list[str]:
        """What the reader must be told, each with its cause and remedy."""
        return []

    def thread_columns(self) -> list[tuple[Column, dict[int, float]]]:
        """Further columns of the `threads` table, with their values by thread id."""
        return []
