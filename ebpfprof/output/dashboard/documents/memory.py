"""Leak verdicts, holders, the native heap's tables, and each line's growth in a range of time."""

from collections import defaultdict

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from ebpfprof.analysis.coverage import SwitchTimes, armed_intervals, armed_within
from ebpfprof.analysis.heap.leaks import LeakVerdict, verdicts
from ebpfprof.analysis.heap.lines import HeapLines, HeapSummary
from ebpfprof.analysis.heap.sites import sites_of
from ebpfprof.analysis.heap.usage import Heap
from ebpfprof.analysis.memory.contents import MemoryContents
from ebpfprof.analysis.memory.leaks import find_leaks
from ebpfprof.analysis.memory.snapshots import Snapshots
from ebpfprof.analysis.pools import pools
from ebpfprof.common import text
from ebpfprof.output.dashboard.documents.overview import Extent, extent, unless_filtered
from ebpfprof.output.dashboard.parameters import Parameters
from ebpfprof.output.report.memory import advice, titled_parts
from ebpfprof.output.report.sections.pools import pool_table
from ebpfprof.output.report.table import Column, Table, Value
from ebpfprof.output.report.tables.heap import HEAP_TABLES
from ebpfprof.recording import query
from ebpfprof.recording.model import LEFT_PROFILES, Armed
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection

_MOST_EXPORTED = 20
_MOST_HELD = 8
_MOST_ROWS = 500
_FULL_COVERAGE = 0.98
GROWTH_COLUMNS = [
    Column("growth_bytes", "GROWTH", "bytes"),
    Column("live_bytes", "LIVE AT END", "bytes"),
    Column("alloc_calls", "ALLOCS", "count"),
    Column("alloc_bytes", "ALLOCATED", "bytes"),
    Column("caller", "CALLER", "name"),
]


class HeldMemory(Struct):
    contents: MemoryContents
    parts: list[tuple[str, int]]
    """Titles and sizes, the largest first."""
    advice: list[str]


class Memory(Extent):
    leaks: list[LeakVerdict]
    tables: list[Table]
    nothing: tuple[str, str] | None
    """A title and a sentence that say why there is nothing to show."""
    heap: HeapSummary | UnsetType
    held: list[HeldMemory]


def memory(recording: Recording, selection: Selection, _: Parameters) -> Memory:
    """Of the selection, only the filter of processes applies."""
    heap, pids = Heap(recording, selection.pids), selection.pids
    builders = HEAP_TABLES if heap.collected else {}
    tables = [replace(build(heap), title=name.title()) for name, build in builders.items()]
    if chosen_pools := [pool for pool in pools(recording) if not pids or pool.pid in pids]:
        tables.append(replace(pool_table(chosen_pools), title="Pools"))
    snapshots = Snapshots(recording, pids)
    largest = snapshots.contents[:_MOST_HELD]
    held = [HeldMemory(each, titled_parts(each), advice(each)) for each in largest]
    nothing = None if heap.usage or chosen_pools or held else _why_nothing(heap, pids)
    summary = HeapLines(heap).summary() if heap.collected else UNSET
    found = find_leaks(heap, snapshots)
    return Memory(*extent(recording), verdicts(found), tables, nothing, summary, held)


def _why_nothing(heap: Heap, pids: tuple[int, ...]) -> tuple[str, str]:
    unseen = "No allocation was seen"
    if heap.mode == "windowed":
        why = "The probes were armed in windows, and none of them met a call of malloc or new."
        return unseen, why
    if heap.summaries:
        why = "The target may have a heap of its own."
        return unseen, f"The probes have seen no call of malloc or new. {why}"
    switching = SwitchTimes(heap.recording)
    chosen = heap.recording.processes_in(Selection(pids=pids))
    if chosen and not any(switching.was_on(process.id, "heap") for process in chosen):
        return "The heap probes are off", "A running daemon switches them in the Processes view."
    return "No allocator was probed", "Nothing is known of this heap. The notices may say why."


def exported(recording: Recording, selection: Selection) -> list[Parameters]:
    if not unless_filtered(recording, selection):
        return []
    allocating = query.process_totals(recording, Selection("alloc_space"))
    processes = [*(total.process for total in allocating), *recording.processes.values()]
    pids = list(dict.fromkeys(process.pid for process in processes))
    return [{}, *({"pid": str(pid)} for pid in pids[:_MOST_EXPORTED])]


def growth(recording: Recording, selection: Selection, _: Parameters) -> Table:
    """What each line allocated in the selection, and how its live bytes changed."""
    live = selection._replace(profile="inuse_space")
    asked = [
        live._replace(end_ns=selection.start_ns or 0),
        live,
        selection._replace(profile="alloc_objects"),
        selection._replace(profile="alloc_space"),
        selection._replace(profile=LEFT_PROFILES["inuse_space"]),
    ]
    answers = [query.totals(recording, each) for each in asked]
    sites = sites_of(recording, (stack for rows in answers for stack in rows.stacks.tolist()))
    sums: defaultdict[str, list[int]] = defaultdict(lambda: [0] * len(asked))
    for column, rows in enumerate(answers):
        for stack, weight in zip(rows.stacks.tolist(), rows.weights.tolist(), strict=True):
            sums[sites[stack].caller.location][column] += weight
    for figures in sums.values():
        figures[0] = figures[1] + figures.pop() - figures[0]  # what was left was not freed

    ranked = sorted(sums.items(), key=lambda item: (-item[1][0], -item[1][3]))
    shown: list[list[Value]] = [[*figures, name] for name, figures in ranked[:_MOST_ROWS]]
    total: list[Value] = [sum(row[i] for row in sums.values()) for i in range(len(asked) - 1)]
    table = Table(GROWTH_COLUMNS, shown, [*total, "total"], title="Selection")
    return _with_coverage(recording, selection, table)


def heap_coverage(recording: Recording, selection: Selection) -> dict[int, list[Armed]]:
    chosen = {recording.lineage.latest(p.id) for p in recording.processes_in(selection)}
    return {id: own for id, own in armed_intervals(recording, "heap").items() if id in chosen}


def _with_coverage(recording: Recording, selection: Selection, table: Table) -> Table:
    """Keeps a range in which the probes were not armed from showing zero allocations."""
    intervals = heap_coverage(recording, selection)
    start, end = recording.span(selection)
    if not intervals or start == end:
        return table
    share = max(armed_within(own, start, end) for own in intervals.values()) / (end - start)
    if share >= _FULL_COVERAGE:
        return table
    if share or any(row[3] for row in table.rows):
        note = f"The probes were armed for at most {text.percent(share)} of this range."
        return replace(table, note=note)
    rows: list[list[Value]] = [[None, live, None, None, name] for _, live, _, _, name in table.rows]
    note = "The probes were not armed in this range."
    return replace(table, rows=rows, total=[None, None, None, None, "total"], note=note)
