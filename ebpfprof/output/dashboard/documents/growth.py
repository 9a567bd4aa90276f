"""What each line allocated on the native heap in the selection, and how its live bytes moved."""

from collections import defaultdict

from ebpfprof.analysis.coverage import armed_within
from ebpfprof.analysis.heap.sites import place, sites_of
from ebpfprof.common import text
from ebpfprof.output.dashboard.documents.memory import table_document
from ebpfprof.output.dashboard.packing import Document
from ebpfprof.output.dashboard.parameters import Parameters
from ebpfprof.output.report.table import Column, Table, Value
from ebpfprof.recording import query
from ebpfprof.recording.model import LEFT_PROFILES, Armed
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection

_MOST_ROWS = 500
_FULL_COVERAGE = 0.98
_FIGURES = [
    Column("growth_bytes", "GROWTH", "bytes"),
    Column("live_bytes", "LIVE AT END", "bytes"),
    Column("alloc_calls", "ALLOCS", "count"),
    Column("alloc_bytes", "ALLOCATED", "bytes"),
]


def document(recording: Recording, selection: Selection, parameters: Parameters) -> Document:
    live = selection._replace(profile="inuse_space")
    asked = [
        live._replace(end_ns=selection.start_ns or 0),
        live,
        selection._replace(profile="alloc_objects"),
        selection._replace(profile="alloc_space"),
        selection._replace(profile=LEFT_PROFILES["inuse_space"]),
    ]
    answers = [query.totals(recording, each) for each in asked]
    sites = sites_of(recording, (stack for rows in answers for stack in rows.stacks.tolist()))
    sums: defaultdict[str, list[int]] = defaultdict(lambda: [0] * len(asked))
    for column, rows in enumerate(answers):
        for stack, weight in zip(rows.stacks.tolist(), rows.weights.tolist(), strict=True):
            sums[place(sites[stack].caller)][column] += weight
    for figures in sums.values():
        figures[0] = figures[1] + figures.pop() - figures[0]  # what was left was not freed

    ranked = sorted(sums.items(), key=lambda item: (-item[1][0], -item[1][3]))
    shown: list[list[Value]] = [[*figures, name] for name, figures in ranked[:_MOST_ROWS]]
    total: list[Value] = [sum(row[i] for row in sums.values()) for i in range(len(_FIGURES))]
    columns = [*_FIGURES, Column("caller", "CALLER", "name")]
    table = Table(columns, shown, [*total, "total"])
    return table_document("Selection", _with_coverage(recording, selection, table))


def _with_coverage(recording: Recording, selection: Selection, table: Table) -> Table:
    """Where the probes were not armed, no allocation is not the same as none seen."""
    chosen = {process.id for process in recording.processes_in(selection)}
    intervals = defaultdict[int, list[Armed]](list)
    for armed in recording.armed("heap"):
        if armed.process in chosen:
            intervals[recording.lineage.latest(armed.process)].append(armed)
    start, end = recording.span(selection)
    if not intervals or start == end:
        return table
    share = max(armed_within(own, start, end) for own in intervals.values()) / (end - start)
    if share >= _FULL_COVERAGE:
        return table
    if share or any(row[3] for row in table.rows):
        note = f"The probes were armed for at most {text.percent(share)} of this range."
        return table._replace(note=note)
    rows: list[list[Value]] = [[None, live, None, None, name] for _, live, _, _, name in table.rows]
    return Table(
        table.columns, rows, [None] * 4 + ["total"], "The probes were not armed in this range."
    )
