"""Builds a call tree of labels from the recording's tree of addresses, a whole level at a time."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64, ranges
from ebpfprof.recording.array_ops import by_depth, distinct, sum_by
from ebpfprof.recording.chunks import EventRows
from ebpfprof.recording.labels import (
    ALL,
    Label,
    folds_interpreter,
    frames_of_kind,
    label_frames,
    root_label,
)
from ebpfprof.recording.model import ModuleKind
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.stack_tables import StackTree
from ebpfprof.recording.tree import CallTree

Identity = Callable[[Label], Hashable]

_LOW = 0xFFFFFFFF


def same_function(label: Label) -> Hashable:
    """A native function's code can come from several files; managed ones are known by theirs."""
    file = label.file if label.line or label.kind == "managed" else None
    return label.function, label.module, label.kind, file, label.line


class _Forest(NamedTuple):
    """The selected stacks with all their ancestors, a copy for each group, roots first."""

    groups: I64
    nodes: I64
    parents: I64
    levels: list[slice]
    leaves: I64
    """Where each selected stack is."""


def merged_tree(
    recording: Recording, selection: Selection, rows: EventRows, identity: Identity
) -> tuple[CallTree, I64]:
    """The tree in which labels of equal identity are one, and the node of each row."""
    if not len(rows.stacks):
        zero = np.zeros(1, np.int64)
        return CallTree([ALL], zero, zero, zero, zero), zero[:0]
    threads, thread_of_row = distinct(rows.threads)
    names: dict[str, int] = {}
    owners = (recording.process_of(thread).name for thread in threads.tolist())
    processes = np.array([names.setdefault(name, len(names)) for name in owners])
    folds = folds_interpreter(recording, selection, rows.stacks)
    forest = _ancestry(recording.stacks, processes[thread_of_row] * 2 + folds, rows.stacks)

    labels, lengths, spelled = _label_nodes(recording, selection, forest, list(names))
    if folds.any():
        interpreter = frames_of_kind(recording, ModuleKind.INTERPRETER)
        hidden = interpreter[recording.stacks.frame[forest.nodes]] & (forest.groups & 1 == 1)
        spelled, lengths = spelled[~hidden.repeat(lengths)], np.where(hidden, 0, lengths)
    labels, renumbered = _deduplicate(labels, identity)

    parents, depths, last = _chain(forest, lengths)
    parent, label, depth, merged = _merge(parents, renumbered[np.append(0, spelled)], depths)
    nodes = merged[last[forest.leaves]]
    return CallTree(labels, parent, label, depth, sum_by(nodes, rows.weights, len(parent))), nodes


def _ancestry(stacks: StackTree, groups: I64, leaves: I64) -> _Forest:
    keys = groups << 32 | leaves
    starting = by_depth(stacks.depth[leaves].astype(np.int64))
    found: list[tuple[I64, I64, I64]] = []
    above = keys[:0]
    for rows in reversed(starting):
        level, places = distinct(np.concatenate((above, keys[rows])))
        found.append((level, places[: len(above)], places[len(above) :]))
        above = level & ~_LOW | stacks.parent[level & _LOW]
    found.reverse()

    parents, levels = [np.zeros(len(found[0][0]), np.int64)], []
    places, start = np.empty(len(leaves), np.int64), 0
    for rows, (level, parents_of_next, own) in zip(starting, found, strict=True):
        levels.append(slice(start, start + len(level)))
        parents.append(parents_of_next + start)
        places[rows] = own + start
        start += len(level)
    keys = np.concatenate([level for level, _, _ in found])
    return _Forest(keys >> 32, keys & _LOW, np.concatenate(parents), levels, places)


def _label_nodes(
    recording: Recording, selection: Selection, forest: _Forest, processes: list[str]
) -> tuple[list[Label], I64, I64]:
    """The labels; how many each node of the forest has; and their indexes, in a row."""
    roots = forest.levels[0]
    labels, lengths = [ALL], []
    for group, root in np.column_stack((forest.groups[roots], forest.nodes[roots])).tolist():
        mark = root_label(root)
        labels += [Label(processes[group >> 1], kind="process"), *([mark] if mark else [])]
        lengths.append(2 if mark else 1)

    frames = recording.stacks.frame[forest.nodes[roots.stop :]].astype(np.int64)
    used = np.zeros(len(recording.frames.module), np.bool_)
    used[frames] = True
    named = label_frames(recording, np.flatnonzero(used), lines=selection.lines)
    frames = (used.cumsum() - 1)[frames]
    frame_lengths = named.lengths[frames]
    spelled = (named.indexes + len(labels))[ranges(named.starts[frames], frame_lengths)]
    return (
        labels + named.labels,
        np.concatenate((lengths, frame_lengths)),
        np.concatenate((np.arange(1, len(labels)), spelled)),
    )


def _deduplicate(labels: list[Label], identity: Identity) -> tuple[list[Label], I64]:
    """The root's label and then the others sorted by name, and the new index of each old one."""
    kept, numbers = [ALL], [0] * len(labels)
    seen: dict[Hashable, int] = {}
    names = [label.function for label in labels]
    for index in sorted(range(1, len(labels)), key=names.__getitem__):
        numbers[index] = number = seen.setdefault(identity(labels[index]), len(kept))
        if number == len(kept):
            kept.append(labels[index])
    return kept, np.array(numbers, np.int64)


def _chain(forest: _Forest, lengths: I64) -> tuple[I64, I64, I64]:
    """Gives each label a node of its own, after root 0.

    Returns their parents and depths, and the innermost one for each node of the forest.
    """
    ends = lengths.cumsum()
    last, depth = ends.copy(), lengths.copy()
    any_hidden = not lengths.all()
    for level in forest.levels[1:]:
        above = forest.parents[level]
        depth[level] += depth[above]
        if any_hidden:
            last[level] = np.where(lengths[level] > 0, last[level], last[above])
    callers = last[forest.parents]
    callers[forest.levels[0]] = 0
    parents = np.arange(-1, ends[-1])
    parents[0] = 0
    shown = np.flatnonzero(lengths) if any_hidden else slice(None)
    parents[(ends - lengths + 1)[shown]] = callers[shown]
    return parents, np.append(0, ranges(depth - lengths + 1, lengths)), last


def _merge(parents: I64, labels: I64, depths: I64) -> tuple[I64, I64, I64, I64]:
    """Joins siblings of one label. Gives parents, labels and depths, and where each node went."""
    bits = int(labels.max()).bit_length()
    merged = np.zeros(len(parents), np.int64)
    levels, count = [np.zeros(1, np.int64)], 1
    for nodes in by_depth(depths)[1:]:
        level, places = distinct(merged[parents[nodes]] << bits | labels[nodes])
        merged[nodes] = places + count
        levels.append(level)
        count += len(level)
    keys = np.concatenate(levels)
    depth = np.arange(len(levels)).repeat([len(level) for level in levels])
    return keys >> bits, keys & ((1 << bits) - 1), depth, merged
