"""The few functions and the one path that explain most of a profile."""

from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64, Bools
from ebpfprof.recording.array_ops import distinct, sum_by
from ebpfprof.recording.labels import Label
from ebpfprof.recording.tree import CallTree

_MOST_CALLERS = 4


class Hotspot(NamedTuple):
    label: Label
    self_weight: int
    kernel_weight: int
    """Spent in the kernel after entering it from this very function."""
    total: int
    callers: list[tuple[Label, float]]
    """The main caller, its main caller and so on, each with its share of the one before."""


def hotspots(tree: CallTree, count: int) -> list[Hotspot]:
    """The most expensive functions. Kernel time counts for the function that entered the kernel.

    That is what the reader can change, and it gathers time that is spread thinly in the kernel.
    """
    in_kernel = tree.of_labels(lambda label: label.kind == "kernel")
    in_code = tree.of_labels(lambda label: label.is_code)
    is_listed = np.array([label.kind not in ("root", "process") for label in tree.labels])
    entries = in_kernel & (in_code & ~in_kernel)[tree.parent]
    entered = sum_by(tree.parent[entries], tree.total[entries], len(tree.label))

    cost = np.where(tree.below(entries), 0, tree.self_weight + entered)

    costs = np.where(is_listed, sum_by(tree.label, cost, len(tree.labels)), 0)
    spots = []
    for label in (-costs).argsort(kind="stable")[:count].tolist():
        if costs[label] > 0:
            nodes = np.flatnonzero(tree.label == label)
            own, total = int(tree.self_weight[nodes].sum()), tree.total_of(nodes)
            callers = _callers(tree, nodes, cost[nodes], in_code)
            kernel = int(entered[nodes].sum())
            spots.append(Hotspot(tree.labels[label], own, kernel, total, callers))
    return spots


def _callers(tree: CallTree, nodes: I64, weights: I64, in_code: Bools) -> list[tuple[Label, float]]:
    chain: list[tuple[Label, float]] = []
    nodes, weights = nodes[weights > 0], weights[weights > 0]
    while len(nodes) and len(chain) < _MOST_CALLERS:
        callee, nodes = tree.label[nodes[0]], tree.parent[nodes]
        while (recursive := in_code[nodes] & (tree.label[nodes] == callee)).any():
            nodes = np.where(recursive, tree.parent[nodes], nodes)
        labels, places = distinct(tree.label[nodes])
        sums = sum_by(places, weights, len(labels))
        best = int(sums.argmax())
        label, share = tree.labels[labels[best]], float(sums[best] / sums.sum())
        if not label.is_code:
            break
        chain.append((label, share))
        if share < 0.5:
            break
        nodes, weights = nodes[places == best], weights[places == best]
    return chain


def hot_path(tree: CallTree) -> tuple[list[Label], int]:
    """From the root, always into the heaviest callee for as long as it matters; and its weight."""
    node = 0
    while children := tree.children(node):
        child = children[int(tree.total[children.start : children.stop].argmax())]
        label = tree.labels[tree.label[child]]
        minor = tree.total[child] < max(tree.self_weight[node], tree.total[0] // 10)
        if tree.labels[tree.label[node]].is_code and (minor or label.kind == "kernel"):
            break
        node = child
    return tree.path(node)[1:], int(tree.total[node])
