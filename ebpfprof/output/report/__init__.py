"""What a recording says: for a terminal, as JSON, and as findings in plain words."""

from typing import Any, TextIO

from ebpfprof.output.report import layout
from ebpfprof.output.report.section import Finding
from ebpfprof.output.report.whole import Report
from ebpfprof.recording.reader import Recording

__all__ = ["Finding", "Report", "document", "findings", "notices", "render", "trust"]


def render(recording: Recording, stream: TextIO) -> None:
    layout.show(Report(recording).lines(layout.width_of(stream)), stream)


def document(recording: Recording) -> dict[str, Any]:
    return Report(recording).document()


def findings(recording: Recording) -> list[Finding]:
    return Report(recording).findings()


def trust(recording: Recording) -> str:
    return " | ".join(Report(recording).trust())


def notices(recording: Recording) -> list[str]:
    return Report(recording).notices()
