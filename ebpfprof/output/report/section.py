"""What a part of the report can contribute."""

from collections.abc import Iterable
from enum import IntEnum
from typing import ClassVar

import msgspec

from ebpfprof.analysis.results import Results
from ebpfprof.output.report.layout import Line


class Severity(IntEnum):
    INFO = 0
    WARNING = 1
    PROBLEM = 2


class Finding(msgspec.Struct, frozen=True):
    """A sentence in plain words, and where to look for its evidence."""

    text: str
    profile: str
    function: str | None = None
    file: str | None = None
    line: int | None = None
    start_ns: int | None = None
    end_ns: int | None = None
    severity: Severity = Severity.INFO
    tid: int | None = None
    pid: int | None = None
    module: str | None = None


class Section:
    """Puts one topic's results into words. A section without lines is left out of the text."""

    title: ClassVar[str]
    """At most six capitals, for the margin."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self.recording = results.recording

    def lines(self, width: int) -> Iterable[Line]:
        return ()

    def json_keys(self) -> msgspec.Struct | None:
        """For a runtime's section: its fields become further top-level keys of `report --json`."""
        return None

    def findings(self) -> Iterable[Finding]:
        return ()

    def trust(self) -> Iterable[str]:
        """Short phrases for the line that says how far the figures can be trusted."""
        return ()

    def notices(self) -> Iterable[str]:
        """What the reader must be told, each with its cause and remedy."""
        return ()
