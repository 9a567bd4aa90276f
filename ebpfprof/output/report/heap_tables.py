"""What the tables of the native heap share."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from ebpfprof.analysis.heap.sites import Site
from ebpfprof.analysis.heap.usage import Heap
from ebpfprof.common import text
from ebpfprof.common.units import SECOND
from ebpfprof.output.report.table import Column, Table, Value

OTHER = "[other]"

_MOST_ROWS = 500
_FIGURES = [
    Column("alloc_calls", "ALLOCS", "count"),
    Column("free_calls", "FREES", "count"),
    Column("alloc_bytes", "ALLOCATED", "bytes"),
    Column("free_bytes", "FREED", "bytes"),
    Column("live_blocks", "LIVE", "count"),
    Column("live_bytes", "LIVE BYTES", "bytes"),
]
_LEFT_FIGURES = [
    Column("left_blocks", "LEFT", "count"),
    Column("left_bytes", "LEFT BYTES", "bytes"),
]
_LEFT_NOTE = (
    "LEFT blocks were live when their process exited, its probes were switched off or the daemon"
    " restarted."
)

Names = tuple[Value, ...]


def usage_table(heap: Heap, names: list[Column], name: Callable[[Site], Names]) -> Table | None:
    """Allocations, and the frees of those same blocks, merged by what `name` gives."""
    if not heap.collected:
        return None
    figures = _FIGURES + _LEFT_FIGURES if heap.total.left else _FIGURES
    sums: defaultdict[Names, list[int]] = defaultdict(lambda: [0] * len(figures))
    for (_, stack), usage in heap.usage.items():
        calls = usage.allocs, usage.frees, usage.alloc_bytes, usage.freed_bytes
        values = *calls, usage.live, usage.live_bytes, usage.left, usage.left_bytes
        row = sums[name(heap.sites[stack])]
        for index, value in enumerate(values[: len(figures)]):
            row[index] += value
    table = summed_table(heap, figures, names, sums, by=2)
    return table._replace(note=f"{table.note} {_LEFT_NOTE}") if heap.total.left else table


def summed_table(
    heap: Heap,
    figures: list[Column],
    names: list[Column],
    sums: Mapping[Names, Sequence[int]],
    by: int,
) -> Table:
    """The largest by one figure first. It always ends with [other], which holds the rest."""
    ranked = sorted(sums.items(), key=lambda item: (-item[1][by], str(item[0])))
    shown = [item for item in ranked if item[0][0] != OTHER][:_MOST_ROWS]
    total = [sum(values[index] for values in sums.values()) for index in range(len(figures))]
    rest = [whole - sum(values[index] for _, values in shown) for index, whole in enumerate(total)]
    blank = [""] * (len(names) - 1)
    rows: list[list[Value]] = [[*values, *key] for key, values in shown]
    rows.append([*rest, OTHER, *blank])
    return Table(figures + names, rows, [*total, "total", *blank], _note(heap))


def _note(heap: Heap) -> str:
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
