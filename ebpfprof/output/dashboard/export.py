"""The data of a dashboard that has no server.

Documents that depend on the range that the reader drags are summed from the events, by
`web/offline/`. Every other document is answered beforehand.
"""

from collections import defaultdict
from urllib.parse import urlencode

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ebpfprof.analysis import comparability, pauses
from ebpfprof.analysis.diff import Comparison, Side
from ebpfprof.analysis.heap.sites import sites_of
from ebpfprof.analysis.heap.usage import Heap
from ebpfprof.arch import ABI
from ebpfprof.common.arrays import I32, I64
from ebpfprof.common.units import MILLISECOND, SECOND
from ebpfprof.output.dashboard.comparison import Diff, MatchedLabels, comparison, matched_labels
from ebpfprof.output.dashboard.documents import DOCUMENTS, gc, memory, overview
from ebpfprof.output.dashboard.documents.overview import Extract, Range, RunSummary, ranges
from ebpfprof.output.dashboard.documents.profile import StackColumns
from ebpfprof.output.dashboard.documents.threads import ThreadIdentity, identity
from ebpfprof.output.dashboard.parameters import selection_of
from ebpfprof.output.report.table import Column
from ebpfprof.output.report.tables.heap import accuracy_note
from ebpfprof.recording import query
from ebpfprof.recording.merge import merged_tree, same_function
from ebpfprof.recording.model import Armed
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.schema import UNMEASURED_ROOT
from ebpfprof.recording.selection import Selection

_GC_PROFILES = ("gc_pause", "managed_space", "managed_objects")
_HEAP_PROFILES = ("inuse_space", "alloc_objects", "alloc_space", "left_space")


class EventTree(Struct):
    stacks: StackColumns
    node: I32
    """The node of each stack."""
    matched: MatchedLabels


class BlamedLine(gc.GcFrame):
    class_name: str | None = None


class EventColumns(Struct):
    """One profile. The columns from `millisecond` to `samples` have a row for each event."""

    profile: str
    unit: str
    level: bool
    threads: list[ThreadIdentity]
    process_ids: list[int]
    """The process id of each thread."""
    millisecond: I64
    thread: I32
    stack: I32
    """A number for each pair of thread and stack."""
    weight: I64
    samples: I32
    trees: list[EventTree]
    """Without interpreter frames, and then with them if there are any."""
    lines: list[BlamedLine]
    line: I32
    """The line of each stack, in the profiles that the GC and Memory views list by line."""
    gaps: list[Range]
    gaps_by_pid: dict[str, list[Range]]
    """Where they differ from `gaps`."""
    caveats: list[str]
    """The caveats of any comparison of two ranges."""
    interrupt_entries: list[str]


class Snapshot(Struct):
    summary: RunSummary
    answers: dict[str, object]
    """Documents, by their name and query."""
    events: dict[str, EventColumns]
    collections: gc.GcHistories | None
    """None under a filter of threads, since the pauses have the stacks of other threads."""
    growth_columns: list[Column]
    heap_coverage: dict[int, list[Armed]]
    pids: dict[int, int]
    """By process id, like `heap_coverage`."""
    baseline: Diff | None


def snapshot(recording: Recording, selection: Selection, baseline: Diff | None = None) -> Snapshot:
    answers = {}
    for name, (document, exported) in DOCUMENTS.items():
        for parameters in exported(recording, selection) if exported else ():
            asked = selection_of(recording, parameters)
            narrowed = selection._replace(profile=asked.profile, pids=asked.pids or selection.pids)
            key = f"{name}?{urlencode(sorted(parameters.items()))}"
            answers[key] = document(recording, narrowed, parameters)
    start, end = (time / SECOND for time in recording.span(selection))
    shown = [*(f"process {p}" for p in selection.pids), *(f"thread {t}" for t in selection.threads)]
    note = accuracy_note(Heap(recording, selection.pids))
    extract = Extract(start, end, selection.profile, shown, note)
    summary = overview.summary(recording, selection, {})
    profiles = dict.fromkeys([*recording.run.profiles, "gc_pause", "left_space"])
    return Snapshot(
        replace(summary, extract=extract, has_baseline=bool(baseline)),
        answers,
        {name: _events(recording, selection._replace(profile=name)) for name in profiles},
        None if selection.threads else gc.histories(recording, selection),
        memory.GROWTH_COLUMNS,
        memory.heap_coverage(recording, selection),
        {process.id: process.pid for process in recording.processes_in(selection)},
        baseline,
    )


def diff_snapshot(a: Side, b: Side, verdict: Comparison | None = None) -> Snapshot:
    """B's dashboard, which opens on its comparison with A."""
    return snapshot(b.recording, b.selection, comparison(a, b, verdict))


def _events(recording: Recording, selection: Selection) -> EventColumns:
    if selection.kind.level:
        selection = selection._replace(start_ns=None)
    rows = query.events(recording, selection)
    ids, thread_of_row = np.unique(rows.threads, return_inverse=True)
    _, firsts, stack_of_row = np.unique(rows.threads << 32 | rows.stacks, True, True)
    stacks, trees, blamed = rows.take(firsts), [], []
    for interpreter_frames in (False, True) if overview.has_interpreter(recording) else (False,):
        detail = selection._replace(lines=True, interpreter_frames=interpreter_frames)
        tree, nodes = merged_tree(recording, detail, stacks, same_function)
        matched = matched_labels(recording, tree.labels)
        trees.append(EventTree(StackColumns.of(tree), nodes.astype(np.int32), matched))
        if selection.profile in _GC_PROFILES and not interpreter_frames:
            classes = (pauses.allocated_class(tree.labels[leaf]) for leaf in tree.label[nodes])
            blamed = list(zip(pauses.blamed_lines(tree, nodes), classes, strict=True))
    if selection.profile in _HEAP_PROFILES:
        sites = sites_of(recording, stacks.stacks.tolist())
        blamed = [(sites[stack].caller, None) for stack in stacks.stacks.tolist()]
    lines = {line: number for number, line in enumerate(dict.fromkeys(blamed))}
    threads = [recording.thread(id) for id in ids.tolist()]
    measured = recording.stacks.root[rows.stacks] < UNMEASURED_ROOT
    return EventColumns(
        profile=selection.profile,
        unit=selection.kind.unit,
        level=selection.kind.level,
        threads=[ThreadIdentity(*identity(recording, thread)) for thread in threads],
        process_ids=[recording.lineage.latest(thread.process) for thread in threads],
        millisecond=rows.times // MILLISECOND,
        thread=thread_of_row.astype(np.int32),
        stack=stack_of_row.astype(np.int32),
        weight=rows.weights,
        samples=np.where(measured, rows.counts, 0).astype(np.int32),
        trees=trees,
        lines=[BlamedLine(*gc.frame(label), class_name) for label, class_name in lines],
        line=np.array([lines[line] for line in blamed], np.int32),
        gaps=ranges(recording.gaps_in(selection)),
        gaps_by_pid=_gaps_by_pid(recording, selection, ids),
        caveats=list(comparability.gaps(recording, selection.profile, "the recording")),
        interrupt_entries=list(ABI.interrupt_entries),
    )


def _gaps_by_pid(recording: Recording, selection: Selection, ids: I64) -> dict[str, list[Range]]:
    """For the processes of the threads with these ids."""
    images = defaultdict(list)
    for process in recording.processes_in(selection):
        images[process.pid].append(process)
    common = recording.gaps_in(selection)
    return {
        str(pid): ranges(own)
        for pid in sorted({recording.process_of(id).pid for id in ids.tolist()})
        if (own := recording.gaps(selection.profile, images[pid])) != common
    }
