"""Leak verdicts and the native heap's tables."""

from ebpfprof.dashboard.documents import findings
from ebpfprof.dashboard.packing import Document
from ebpfprof.dashboard.parameters import Parameters
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from ebpfprof.report import Report
from ebpfprof.report.sections.heap import NativeHeap
from ebpfprof.report.sections.leaks import Leaks
from ebpfprof.report.table import Table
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
        table_document(title, table)
        for title, module in _TABLES.items()
        if (table := module.build(report))
    ]
    sections = NativeHeap(report.subject).document() | Leaks(report.subject).document()
    return {**sections, "tables": tables}


def table_document(title: str, table: Table) -> Document:
    columns = [column._asdict() for column in table.columns]
    return {**table._asdict(), "title": title, "columns": columns}


exported = findings.exported
