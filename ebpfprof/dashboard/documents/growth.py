"""What each line allocated on the native heap in the selection, and how its live bytes moved."""

from collections import defaultdict

from ebpfprof.analysis.heap.sites import place, sites_of
from ebpfprof.dashboard.documents.memory import table_document
from ebpfprof.dashboard.packing import Document
from ebpfprof.dashboard.parameters import Parameters
from ebpfprof.recording import query
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from ebpfprof.report.table import Column, Table, Value

_MOST_ROWS = 500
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
    ]
    answers = [query.totals(recording, each) for each in asked]
    sites = sites_of(recording, (stack for rows in answers for stack in rows.stacks.tolist()))
    sums: defaultdict[str, list[int]] = defaultdict(lambda: [0] * len(asked))
    for column, rows in enumerate(answers):
        for stack, weight in zip(rows.stacks.tolist(), rows.weights.tolist(), strict=True):
            sums[place(sites[stack].caller)][column] += weight
    for figures in sums.values():
        figures[0] = figures[1] - figures[0]

    ranked = sorted(sums.items(), key=lambda item: (-item[1][0], -item[1][3]))
    shown: list[list[Value]] = [[*figures, name] for name, figures in ranked[:_MOST_ROWS]]
    total: list[Value] = [sum(row[i] for row in sums.values()) for i in range(len(_FIGURES))]
    columns = [*_FIGURES, Column("caller", "CALLER", "name")]
    return table_document("Selection", Table(columns, shown, [*total, "total"]))
