"""The report's findings in plain words, each with the place of its evidence."""

import msgspec

from ebpfprof.output import report
from ebpfprof.output.dashboard.documents.progress import extent
from ebpfprof.output.dashboard.evidence import evidence
from ebpfprof.output.dashboard.packing import Document
from ebpfprof.output.dashboard.parameters import Parameters
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection


def document(recording: Recording, selection: Selection, parameters: Parameters) -> Document:
    findings = [
        msgspec.to_builtins(finding) | {"evidence": evidence(recording, finding)}
        for finding in report.findings(recording)
    ]
    return {"findings": findings, **extent(recording)}


def exported(recording: Recording, selection: Selection) -> list[Parameters]:
    """They are about the whole recording, and would give away what a filter left out."""
    filters = (selection.pids, selection.threads, selection.start_ns, selection.end_ns is not None)
    return [] if any(filters) else [{}]
