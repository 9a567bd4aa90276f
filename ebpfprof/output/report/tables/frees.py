"""Frees by the line that made them."""

from collections import defaultdict

from ebpfprof.analysis.heap.sites import place
from ebpfprof.output.report.heap_tables import Names, summed_table
from ebpfprof.output.report.table import Column, Table
from ebpfprof.output.report.whole import Report

_FIGURES = [
    Column("free_calls", "FREES", "count"),
    Column("free_bytes", "FREED", "bytes"),
    Column("untracked_calls", "UNTRACKED", "count"),
]
_NAMES = [Column("caller", "CALLER", "name"), Column("method", "METHOD", "name")]
_UNTRACKED = " UNTRACKED are frees of blocks that were not sampled, or are older than the probes."


def build(report: Report) -> Table | None:
    heap = report.subject.heap
    if not heap.collected:
        return None
    sums: defaultdict[Names, list[int]] = defaultdict(lambda: [0, 0, 0])
    for details in heap.details.values():
        for index, _, *figures in details.frees:
            site = heap.sites[details.stacks[index]]
            row = sums[place(site.caller), site.method]
            row[:] = map(sum, zip(row, figures, strict=True))
    table = summed_table(heap, _FIGURES, _NAMES, sums, by=0)
    return table._replace(note=table.note + _UNTRACKED)
