"""The tables of `report --table`."""

from ebpfprof.analysis.results import Results
from ebpfprof.common.errors import UserError
from ebpfprof.output.report.sections.calls import call_table
from ebpfprof.output.report.sections.pools import pool_table
from ebpfprof.output.report.table import Table
from ebpfprof.output.report.tables.heap import HEAP_TABLES
from ebpfprof.output.report.tables.threads import thread_table

TABLES = sorted([*HEAP_TABLES, "calls", "pools", "threads"])
_NEEDS = {
    "pools": ("pool allocations", "--heap, for a declared pool allocator"),
    "calls": ("timed calls", "--calls PATTERN"),
}


def build(results: Results, name: str) -> Table:
    if name == "threads":
        return thread_table(results)
    if name == "calls" and results.calls.collected:
        return call_table(results.calls)
    if name == "pools" and results.pools:
        return pool_table(results.pools)
    if name in HEAP_TABLES and results.heap.collected:
        return HEAP_TABLES[name](results.heap)
    data, flag = _NEEDS.get(name, ("heap calls", "--heap sampled or --heap exact"))
    cause = f"{results.recording.path} has no {data} for the {name} table."
    raise UserError(cause, f"They are recorded with {flag}.")
