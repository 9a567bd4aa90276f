"""The tables of `report --table`."""

from collections.abc import Callable

from ebpfprof.analysis.results import Results
from ebpfprof.common.errors import UserError
from ebpfprof.output.report.sections.calls import call_table
from ebpfprof.output.report.sections.pools import pool_table
from ebpfprof.output.report.table import Table
from ebpfprof.output.report.tables import heap
from ebpfprof.output.report.tables.threads import thread_table

TABLES: dict[str, Callable[[Results], Table | None]] = {
    "callers": lambda results: heap.callers(results.heap),
    "calls": lambda results: call_table(results.calls),
    "frees": lambda results: heap.frees(results.heap),
    "functions": lambda results: heap.functions(results.heap),
    "libraries": lambda results: heap.libraries(results.heap),
    "pools": lambda results: pool_table(results.pools),
    "threads": thread_table,
}
"""Each gives None if the recording lacks its data."""

_NEEDS_HEAP = "heap calls", "They are recorded with --heap sampled or --heap exact."
_NEEDS = {
    "pools": ("pool allocations", "They are recorded with --heap, for a declared pool allocator."),
    "calls": ("timed calls", "They are recorded with --calls PATTERN."),
}


def build(results: Results, name: str) -> Table:
    if (table := TABLES[name](results)) is None:
        data, remedy = _NEEDS.get(name, _NEEDS_HEAP)
        raise UserError(f"{results.recording.path} has no {data} for the {name} table.", remedy)
    return table
