"""The tables of `report --table`. Each is a module of its name that defines `build`."""

import importlib
import pkgutil

from ebpfprof.common.errors import UserError
from ebpfprof.output.report.table import Table
from ebpfprof.output.report.whole import Report

_HEAP = ("heap calls", "They are recorded with --heap sampled or --heap exact.")
_NEEDS = {
    "callers": _HEAP,
    "frees": _HEAP,
    "functions": _HEAP,
    "libraries": _HEAP,
    "pools": ("pool allocations", "They are recorded with --heap, for a declared pool allocator."),
    "calls": ("timed calls", "They are recorded with --calls PATTERN."),
}


def names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def build(report: Report, name: str) -> Table:
    """A module's `build(report)` gives a `Table`, or None when the recording lacks its data."""
    table: Table | None = importlib.import_module(f"{__name__}.{name}").build(report)
    if table is None:
        data, remedy = _NEEDS.get(name, ("data", "Record again with its collector on."))
        raise UserError(f"{report.recording.path} has no {data} for the {name} table.", remedy)
    return table
