"""Leak verdicts and the native heap's tables."""

from ebpfprof.analysis.heap.usage import Heap
from ebpfprof.analysis.pools import pools
from ebpfprof.analysis.switching import Switching
from ebpfprof.output.dashboard.documents import findings
from ebpfprof.output.dashboard.documents.progress import extent
from ebpfprof.output.dashboard.packing import Document
from ebpfprof.output.dashboard.parameters import Parameters
from ebpfprof.output.report import Report
from ebpfprof.output.report.sections.heap import NativeHeap
from ebpfprof.output.report.sections.leaks import Leaks
from ebpfprof.output.report.table import Table
from ebpfprof.output.report.tables import callers, frees, functions, libraries
from ebpfprof.output.report.tables.pools import table_of
from ebpfprof.recording import query
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection

_TABLES = {
    "Callers": callers,
    "Functions": functions,
    "Libraries": libraries,
    "Frees": frees,
}
_MOST_EXPORTED = 20


def document(recording: Recording, selection: Selection, parameters: Parameters) -> Document:
    """It follows the filter of processes alone."""
    report, pids = Report(recording), selection.pids
    heap = report.subject.heap = Heap(recording, pids)
    built = {title: module.build(report) for title, module in _TABLES.items()}
    built["Pools"] = table_of([p for p in pools(recording) if not pids or p.pid in pids])
    tables = [table_document(title, table) for title, table in built.items() if table]
    sections = NativeHeap(report.subject).document() | Leaks(report.subject).document()
    nothing = None if heap.usage or built["Pools"] else _why_nothing(heap, pids)
    return {**sections, **extent(recording), "tables": tables, "nothing": nothing}


def _why_nothing(heap: Heap, pids: tuple[int, ...]) -> tuple[str, str]:
    """A title and a sentence."""
    if heap.mode == "windowed":
        return (
            "No allocation was seen",
            "The probes were armed in windows, and none of them met a call of malloc or new.",
        )
    if heap.summaries:
        return (
            "No allocation was seen",
            "The probes have seen no call of malloc or new. The target may have a heap of its own.",
        )
    switching = Switching(heap.recording)
    chosen = heap.recording.processes_in(Selection(pids=pids))
    if chosen and not any(switching.was_on(process.id, "heap") for process in chosen):
        return "The heap probes are off", "A running daemon switches them in the Processes view."
    return "No allocator was probed", "Nothing is known of this heap. The notices may say why."


def table_document(title: str, table: Table) -> Document:
    columns = [column._asdict() for column in table.columns]
    return {**table._asdict(), "title": title, "columns": columns}


def exported(recording: Recording, selection: Selection) -> list[Parameters]:
    if not findings.exported(recording, selection):
        return []
    allocating = query.process_totals(recording, Selection("alloc_space"))
    processes = [*(total.process for total in allocating), *recording.processes.values()]
    pids = list(dict.fromkeys(process.pid for process in processes))
    return [{}, *({"pid": str(pid)} for pid in pids[:_MOST_EXPORTED])]
