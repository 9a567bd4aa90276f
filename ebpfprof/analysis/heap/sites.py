"""Finds, in a stack that ends in the allocator, the line that asked for the memory."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ebpfprof.analysis.heap.wrappers import Caller, count_wrappers
from ebpfprof.common.arrays import I64
from ebpfprof.recording.labels import TRUNCATED, Label, label_frames, root_label
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.schema import ROOTS

_DEPTH, _MOST_DEPTH = 16, 256
_ALLOCATORS_PREFIX = re.compile(r"^(__GI_)?(__libc_|_rjem_|je_|tc_|mi_|default_|_+)?")
_OTHER_NAMES = {"cfree": "free", "mmap64": "mmap"}
_GOOGLES_PREFIX = "TCMallocInternal"
_OPERATOR = re.compile(r"(?:tc|mi)_(?:size_returning_)?(new|delete)(_?array)?(?:_\w+)?")
# Parts of the allocator's interface that are built on another part.
_BUILT_ON_MALLOC = re.compile(r"strn?dup|operator (new|delete)(\[\])?")
_FREES = re.compile(r"free.*|s?dallocx|munmap|operator delete.*")


class AllocationSite(NamedTuple):
    method: str
    """The allocator's function, such as `calloc`; empty for weight that has no stack."""
    caller: Label
    """The first frame above the wrappers."""
    wrappers: tuple[str, ...]
    """Outermost first."""
    above: Sequence[Label]
    """Innermost first, and up to the stack's root."""
    library: str
    """The caller's module."""


class _DeepCallers(Sequence[Label]):
    """Few sites are asked for their callers, so the outer frames are labelled only then."""

    def __init__(self, recording: Recording, inner: Sequence[Label], outer_node: int) -> None:
        self._recording, self._inner, self._node = recording, inner, outer_node

    def __getitem__(self, index: Any) -> Any:
        return self._labels[index]

    def __len__(self) -> int:
        return len(self._labels)

    @functools.cached_property
    def _labels(self) -> tuple[Label, ...]:
        tree, node, frames = self._recording.stacks, self._node, []
        while node >= ROOTS:
            frames.append(int(tree.frame[node]))
            node = int(tree.parent[node])
        callers = _callers_by_frame(self._recording, np.unique(frames))
        return *self._inner, *(each.label for frame in frames for each in callers[frame])


def sites_of(
    recording: Recording, stacks: Iterable[int], depth: int = _DEPTH
) -> dict[int, AllocationSite]:
    """Stacks that the recording does not have are left out."""
    tree = recording.stacks
    known = [stack for stack in set(stacks) if 0 <= stack < tree.count]
    nodes, columns = np.array(known, np.int64), []
    for _ in range(depth):
        columns.append(np.where(nodes >= ROOTS, tree.frame[nodes].astype(np.int64), 0))
        nodes = tree.parent[nodes].astype(np.int64)
    rows = np.stack(columns, 1)
    by_frame = _callers_by_frame(recording, np.unique(rows[rows > 0]))
    sites, deeper = {}, []
    for stack, (leaf, *rest), outer in zip(known, rows.tolist(), nodes.tolist(), strict=True):
        if not leaf:
            mark = root_label(int(tree.root[stack])) or TRUNCATED
            sites[stack] = AllocationSite("", mark, (), (), mark.function)
            continue
        callers = [each for frame in rest if frame for each in by_frame[frame]]
        site, is_wrapper = _site(_method(by_frame[leaf][-1].label.function), callers)
        if outer >= ROOTS:
            site = site._replace(above=_DeepCallers(recording, site.above, outer))
            deeper += [stack] if is_wrapper and depth < _MOST_DEPTH else []
        sites[stack] = site
    return sites | sites_of(recording, deeper, depth * 4) if deeper else sites


def _callers_by_frame(recording: Recording, frames: I64) -> dict[int, list[Caller]]:
    """Each frame's functions, innermost first."""
    named = label_frames(recording, frames, lines=True)
    labels = (named.labels[index] for index in named.indexes.tolist())
    spelled = list(map(Caller, labels, recording.frames.block_use[named.symbols].tolist()))
    stretches = zip(frames.tolist(), named.starts.tolist(), named.lengths.tolist(), strict=True)
    return {frame: spelled[start : start + length][::-1] for frame, start, length in stretches}


def _site(method: str, callers: list[Caller]) -> tuple[AllocationSite, bool]:
    """Also whether all the callers are wrappers. The innermost is then the site."""
    while callers and _BUILT_ON_MALLOC.fullmatch(name := _method(callers[0].label.function)):
        method, callers = name, callers[1:]
    if not callers:
        return AllocationSite(method, TRUNCATED, (), (), TRUNCATED.function), False
    count = count_wrappers(callers, allocates=not _FREES.fullmatch(method))
    labels, first = tuple(each.label for each in callers), count % len(callers)
    wrappers, caller = tuple(label.function for label in labels[:first])[::-1], labels[first]
    site = AllocationSite(method, caller, wrappers, labels[first + 1 :], caller.module)
    return site, count == len(callers)


@functools.lru_cache(4096)
def _method(function: str) -> str:
    if function.startswith(_GOOGLES_PREFIX):
        function = "tc" + re.sub("(?=[A-Z])", "_", function.removeprefix(_GOOGLES_PREFIX)).lower()
    if operator := _OPERATOR.fullmatch(function):
        return f"operator {operator[1]}{'[]' if operator[2] else ''}"
    name = _ALLOCATORS_PREFIX.sub("", function)
    return _OTHER_NAMES.get(name, name)
