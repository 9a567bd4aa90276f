"""Allocations by calling function, whatever the line and the allocator function."""

from ebpfprof.report.heap_tables import usage_table
from ebpfprof.report.table import Column, Table
from ebpfprof.report.whole import Report

_NAMES = [Column("caller", "CALLER", "name")]


def build(report: Report) -> Table | None:
    return usage_table(report.subject.heap, _NAMES, lambda site: (site.caller.function,))
