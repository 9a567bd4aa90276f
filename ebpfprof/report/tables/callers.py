"""Allocations by calling line and allocator function."""

from ebpfprof.analysis.heap.sites import place
from ebpfprof.report.heap_tables import usage_table
from ebpfprof.report.table import Column, Table
from ebpfprof.report.whole import Report

_NAMES = [Column("caller", "CALLER", "name"), Column("method", "METHOD", "name")]


def build(report: Report) -> Table | None:
    return usage_table(report.subject.heap, _NAMES, lambda site: (place(site.caller), site.method))
