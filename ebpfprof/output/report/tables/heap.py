"""The tables of the native heap."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from ebpfprof.analysis.heap.sites import AllocationSite
from ebpfprof.analysis.heap.usage import Heap
from ebpfprof.analysis.waiting.locks import locked_allocations
from ebpfprof.common import text
from ebpfprof.common.units import SECOND
from ebpfprof.output.report.table import Column, Table, Value

OTHER = "[other]"

_MOST_ROWS = 500
FREES, FREED = Column("free_calls", "FREES", "count"), Column("free_bytes", "FREED", "bytes")
_FIGURES = [
    Column("alloc_calls", "ALLOCS", "count"),
    FREES,
    Column("alloc_bytes", "ALLOCATED", "bytes"),
    FREED,
    Column("live_blocks", "LIVE", "count"),
    Column("live_bytes", "LIVE BYTES", "bytes"),
]
_LEFT = [Column("left_blocks", "LEFT", "count"), Column("left_bytes", "LEFT BYTES", "bytes")]
_FREE_FIGURES = [FREES, FREED, Column("untracked_calls", "UNTRACKED", "count")]
_CALLER, _METHOD = Column("caller", "CALLER", "name"), Column("method", "METHOD", "name")
_UNTRACKED = " UNTRACKED are frees of blocks that were not sampled, or are older than the probes."
_LEFT_NOTE = (
    " LEFT blocks were live when their process exited, its probes were switched off or the daemon"
    " restarted."
)

Names = tuple[Value, ...]


def callers(heap: Heap) -> Table:
    """Allocations by calling line and allocator function."""
    table = _usage_table(heap, [_CALLER, _METHOD], _line_and_method)
    if table.total and "lock_held" in heap.recording.run.profiles:
        locked, watched = locked_allocations(heap, _line_and_method)
        table.columns.insert(-2, Column("under_lock_share", "UNDER LOCK", "share"))
        for row in table.rows:
            names = tuple(row[-2:])
            row.insert(-2, locked[names] / watched[names] if watched[names] else None)
        table.total.insert(-2, locked.total() / watched.total() if watched else None)
    return table


def functions(heap: Heap) -> Table:
    return _usage_table(heap, [_CALLER], lambda site: (site.caller.function,))


def libraries(heap: Heap) -> Table:
    return _usage_table(heap, [Column("library", "LIBRARY", "name")], lambda site: (site.library,))


def frees(heap: Heap) -> Table:
    """Frees by the line that made them."""
    rows = (
        (_line_and_method(heap.sites[details.stacks[index]]), figures)
        for details in heap.details.values()
        for index, _, *figures in details.frees
    )
    note = accuracy_note(heap) + _UNTRACKED
    return _summed_table(_FREE_FIGURES, [_CALLER, _METHOD], rows, 0, note)


HEAP_TABLES = {"callers": callers, "functions": functions, "libraries": libraries, "frees": frees}


def _line_and_method(site: AllocationSite) -> Names:
    return site.caller.location, site.method


def _usage_table(heap: Heap, names: list[Column], name: Callable[[AllocationSite], Names]) -> Table:
    """Allocations, and the frees of those same blocks, merged by what `name` gives."""
    figures = _FIGURES + _LEFT if heap.total.left else _FIGURES
    rows = []
    for (_, stack), usage in heap.usage.items():
        calls = usage.allocs, usage.frees, usage.alloc_bytes, usage.freed_bytes
        values = *calls, usage.live, usage.live_bytes, usage.left, usage.left_bytes
        rows.append((name(heap.sites[stack]), values[: len(figures)]))
    note = accuracy_note(heap) + (_LEFT_NOTE if heap.total.left else "")
    return _summed_table(figures, names, rows, 2, note)


def _summed_table(
    figures: list[Column],
    names: list[Column],
    parts: Iterable[tuple[Names, Sequence[int]]],
    sort_by: int,
    note: str,
) -> Table:
    """Adds up the parts that have equal names. The last row is [other], which holds the rest."""
    sums = defaultdict[Names, list[int]](lambda: [0] * len(figures))
    for key, values in parts:
        sums[key] = [a + b for a, b in zip(sums[key], values, strict=True)]
    ranked = sorted(sums.items(), key=lambda item: (-item[1][sort_by], str(item[0])))
    shown = [item for item in ranked if item[0][0] != OTHER][:_MOST_ROWS]
    total = [sum(values[index] for values in sums.values()) for index in range(len(figures))]
    rest = [whole - sum(values[index] for _, values in shown) for index, whole in enumerate(total)]
    blank = [""] * (len(names) - 1)
    rows: list[list[Value]] = [[*values, *key] for key, values in shown]
    rows.append([*rest, OTHER, *blank])
    return Table(figures + names, rows, [*total, "total", *blank], note)


def accuracy_note(heap: Heap) -> str:
    summaries = heap.summaries.values()
    if not summaries:
        return "No allocator was probed."
    start, end = min(s.start_ns for s in summaries), max(s.end_ns for s in summaries)
    began = heap.recording.run.started_unix_ns + start
    note = (
        f"Measured from {start / SECOND:.1f} s ({text.wall_clock(began)}) "
        f"to {end / SECOND:.1f} s of the recording."
    )
    if heap.mode == "exact":
        return f"{note} Every call was counted."
    if caveat := heap.accuracy.caveat:
        return (
            f"{note} The amounts are {caveat}. Most frees fell between windows: a block counts as "
            "freed unless seen later."
        )
    return f"{note} The figures are estimates from samples."
