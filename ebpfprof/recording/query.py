"""The queries that all views share, for a live or a saved recording."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.common.errors import UserError
from ebpfprof.common.units import MILLISECOND, SECOND
from ebpfprof.recording import chunks
from ebpfprof.recording.array_ops import distinct, sum_by
from ebpfprof.recording.chunks import EventRows
from ebpfprof.recording.labels import folds_interpreter, frames_of_kind
from ebpfprof.recording.merge import Identity, merged_tree, same_function
from ebpfprof.recording.model import Module, ModuleKind, Process, Thread, UnwindStatus
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.schema import ROOTS, SPANS, UNMEASURED_ROOT
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.tree import CallTree

MAX_BUCKETS = 1 << 22

_STATUS_NAMES = {status.value: status.name.lower() for status in UnwindStatus}


class ThreadTotal(NamedTuple):
    thread: Thread
    process: Process
    weight: int
    count: int  # type: ignore[assignment]


class ProcessTotal(NamedTuple):
    process: Process
    weight: int
    count: int  # type: ignore[assignment]


class Histogram(NamedTuple):
    start_ns: int
    bucket_ns: int
    weights: I64


class ModuleShare(NamedTuple):
    """The weight of the stacks whose innermost frame is in a module."""

    module: Module
    weight: int
    unnamed_weight: int


class Health(NamedTuple):
    """How far a profile can be trusted."""

    samples: int
    complete: int
    truncated: dict[str, int]
    lost: int
    """Dropped records, over the whole recording and all processes."""
    weight: int
    """The total, with `[lost]`, `[skipped]` and `[other]`."""
    named: float | None
    """The share of the measured weight whose innermost frame has a name."""
    modules: list[ModuleShare]


def totals(recording: Recording, selection: Selection) -> EventRows:
    """One row for each thread and stack that has any weight."""
    return recording.summed(selection).nonzero()


def total_weight(recording: Recording, profile: str) -> int:
    return int(recording.summed(Selection(profile)).weights.sum())


def events(recording: Recording, selection: Selection) -> EventRows:
    """Single events in time order; sums only where those have been dropped."""
    rows = EventRows.joined(recording.chunks(selection, coarsest_s=1))
    if selection.start_ns and selection.kind.level:
        rows = rows.take(rows.times >= selection.start_ns)
    return rows.take(rows.times.argsort(kind="stable"))


def call_tree(
    recording: Recording, selection: Selection, identity: Identity = same_function
) -> CallTree:
    return merged_tree(recording, selection, totals(recording, selection), identity)[0]


def thread_totals(recording: Recording, selection: Selection) -> list[ThreadTotal]:
    rows = totals(recording, selection)
    threads, places = distinct(rows.threads)
    weights = sum_by(places, rows.weights, len(threads)).tolist()
    samples = np.where(recording.stacks.root[rows.stacks] < UNMEASURED_ROOT, rows.counts, 0)
    counts = sum_by(places, samples, len(threads)).tolist()
    found = [
        ThreadTotal(recording.thread(thread), recording.process_of(thread), weight, count)
        for thread, weight, count in zip(threads.tolist(), weights, counts, strict=True)
    ]
    return sorted(found, key=lambda total: -total.weight)


def process_totals(recording: Recording, selection: Selection) -> list[ProcessTotal]:
    """A process that lived through several of a daemon's runs is listed once, by its last id."""
    found: dict[int, ProcessTotal] = {}
    for _, in_a_run, weight, count in thread_totals(recording, selection):
        process = recording.processes.get(recording.lineage.latest(in_a_run.id), in_a_run)
        so_far = found.get(process.id, ProcessTotal(process, 0, 0))
        found[process.id] = ProcessTotal(process, so_far.weight + weight, so_far.count + count)
    return sorted(found.values(), key=lambda total: -total.weight)


def histogram(recording: Recording, selection: Selection, bucket_ns: int) -> Histogram:
    """The weight in each bucket of time; for a level profile, the level at each bucket's end."""
    bucket_ns = min(max(bucket_ns, MILLISECOND), chunks.FOREVER_S * SECOND)
    start, end = recording.span(selection)
    count = -((start - end) // bucket_ns)
    if count > MAX_BUCKETS:
        raise UserError(
            f"That makes {count:,} buckets of time.", "Choose wider buckets or a shorter range."
        )
    weights = np.zeros(count, np.int64)
    aligned = [s for s in SPANS if bucket_ns % (s * SECOND) == 0 and start % (s * SECOND) == 0]
    if count:
        for rows in recording.chunks(selection, max(aligned, default=1)):
            buckets = np.minimum(np.maximum((rows.times - start) // bucket_ns, 0), count - 1)
            np.add.at(weights, buckets, rows.weights)
    return Histogram(start, bucket_ns, weights.cumsum() if selection.kind.level else weights)


def _visible_leaves(recording: Recording, selection: Selection, stacks: I64) -> I64:
    """The innermost frame of each stack that does not fold away."""
    nodes, folding = stacks.copy(), np.flatnonzero(folds_interpreter(recording, selection, stacks))
    if len(folding):
        interpreter = frames_of_kind(recording, ModuleKind.INTERPRETER)
        while len(folding := folding[interpreter[recording.stacks.frame[nodes[folding]]]]):
            nodes[folding] = recording.stacks.parent[nodes[folding]]
    return recording.stacks.frame[nodes].astype(np.int64)


def health(recording: Recording, selection: Selection) -> Health:
    rows = recording.summed(selection)
    roots = recording.stacks.root[rows.stacks].astype(np.int64)
    counts = sum_by(roots, rows.counts, ROOTS)[:UNMEASURED_ROOT].tolist()
    truncated: Counter[str] = Counter()
    for status, count in enumerate(counts):
        if status and count:
            truncated[_STATUS_NAMES.get(status, "unknown")] += count

    framed = rows.take(rows.stacks >= ROOTS)
    table, frames = recording.frames, _visible_leaves(recording, selection, framed.stacks)
    unnamed = np.where(table.named[table.first_symbol[frames]], 0, framed.weights)
    modules, places = distinct(table.module[frames].astype(np.int64))
    shares = map(
        ModuleShare,
        map(recording.module, modules.tolist()),
        sum_by(places, framed.weights, len(modules)).tolist(),
        sum_by(places, unnamed, len(modules)).tolist(),
    )
    measured = int(rows.weights[roots < UNMEASURED_ROOT].sum())
    return Health(
        samples=sum(counts),
        complete=counts[UnwindStatus.COMPLETE],
        truncated=dict(truncated.most_common()),
        lost=recording.lost(selection.profile),
        weight=int(rows.weights.sum()),
        named=int(framed.weights.sum() - unnamed.sum()) / measured if measured else None,
        modules=sorted(shares, key=lambda share: -share.weight),
    )
