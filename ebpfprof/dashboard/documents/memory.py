"""Leak verdicts and the native heap's tables."""

from ebpfprof.dashboard.documents import findings
from ebpfprof.dashboard.packing import Document
from ebpfprof.dashboard.parameters import Parameters
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from ebpfprof.report import Report
from ebpfprof.report.sections.heap import NativeHeap
from ebpfprof.report.sections.leaks import Leaks
from ebpfprof.report.tables import callers, frees, functions, libraries, pools

_TABLES = {
    "Callers": callers,
    "Functions": functions,
    "Libraries": libraries,
    "Frees": frees,
    "Pools": pools,
}


def document(recording: Recording, selection: Selection, parameters: Parameters) -> Document:
    report = Report(recording)
    tables = [
        {
            "title": title,
            "columns": [column._asdict() for column in table.columns],
            "rows": table.rows,
            "total": table.total,
            "note": table.note,
        }
        for title, module in _TABLES.items()
        if (table := module.build(report))
    ]
    sections = NativeHeap(report.subject).document() | Leaks(report.subject).document()
    return {**sections, "tables": tables}


exported = findings.exported
