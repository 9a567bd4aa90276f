"""Allocations by the file that the caller is in."""

from ebpfprof.output.report.heap_tables import usage_table
from ebpfprof.output.report.table import Column, Table
from ebpfprof.output.report.whole import Report

_NAMES = [Column("library", "LIBRARY", "name")]


def build(report: Report) -> Table | None:
    return usage_table(report.subject.heap, _NAMES, lambda site: (site.library,))
