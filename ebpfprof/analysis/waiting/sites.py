"""Finds, in a stack that ends in the kernel or in a lock, the line that chose to wait."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from ebpfprof.common.runtimes import any_runtime
from ebpfprof.recording import query
from ebpfprof.recording.array_ops import distinct, sum_by
from ebpfprof.recording.labels import Label
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.tree import CallTree
from ebpfprof.recording.waits import GLOBAL_LOCKS

_SYSTEM_MODULE = re.compile(r"(libc|libpthread|libstdc\+\+|libc\+\+|libgcc_s|ld)[.-].*|\[?vdso\]?")
_LIBC_PREFIX = re.compile(r"^(__GI_)?_*(libc_)?")
_SYSTEM_FUNCTION = any_runtime(
    lambda each: each.frames.waiting_functions,
    r"_.*|(pthread|sem|lll|futex|clock)_.*|(u|nano)?sleep|syscall|start_thread|clone3?"
    r"|p?(read|write)(v|64)?|(recv|send)(from|to|msg)?|p?(poll|select)|epoll_p?wait|accept4?|fsync"
    r"|f?get(c|s|char|line)|fread|<?(std|core)::.*",
)


class WaitSite(NamedTuple):
    caller: Label
    """The innermost frame of the program's own, or else the innermost outside the kernel.

    An interpreter's global lock is a place of its own: the line that wants it back is not to blame.
    """
    call: str
    """What it called, such as `nanosleep`; empty if that is the kernel."""
    weight: int


def wait_sites(recording: Recording, selection: Selection) -> list[WaitSite]:
    """The heaviest first. `[skipped]` and its like are among them."""
    tree = query.call_tree(recording, selection._replace(lines=True))
    callers, calls = _callers(tree)
    count = len(tree.labels)
    keys, of_node = distinct(tree.label[callers] * count + tree.label[calls])
    sums = Counter[tuple[Label, str]]()
    weights = sum_by(of_node, tree.self_weight, len(keys))
    for key, weight in zip(keys[weights > 0].tolist(), weights[weights > 0].tolist(), strict=True):
        caller, call = (tree.labels[index] for index in divmod(key, count))
        has_call = call.is_code and call.named and caller.function not in GLOBAL_LOCKS
        sums[caller, _LIBC_PREFIX.sub("", call.function) if has_call else ""] += weight
    return [WaitSite(*pair, weight) for pair, weight in sums.most_common()]


def _callers(tree: CallTree) -> tuple[np.ndarray, np.ndarray]:
    """For each node, the node of the line that waits and that of the function it called, or 0."""
    is_user, is_own = tree.of_labels(lambda label: label.kind != "kernel"), tree.of_labels(_is_own)
    calls = np.zeros_like(tree.label)
    for level in tree.levels:
        above, nodes = tree.parent[level], np.arange(level.start, level.stop)
        called = np.where(is_own[above] & is_user[level], nodes, calls[above])
        calls[level] = np.where(is_own[level], 0, called)
    return tree.best_above(2 * is_own + is_user), calls


def _is_own(label: Label) -> bool:
    if label.kind != "native":
        return label.kind == "managed"
    return not (
        _SYSTEM_MODULE.fullmatch(label.module) or _SYSTEM_FUNCTION.fullmatch(label.function)
    )
