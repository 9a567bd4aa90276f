"""Finds, in a stack that ends in the allocator, the line that asked for the memory."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ebpfprof.common.runtimes import any_runtime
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
_WRAPPER = re.compile(
    r"""
      \w*(malloc|[^a-z]calloc|realloc|memalign|zalloc|strn?dup|memdup)
         (array|0|_n|0_n|_usable|_usable_internal|_internal|_impl|_or_die|_safe|_checked|_wrapper)?
    | (x|z|ztry|k|my|sqlite3)?calloc(_usable|_usable_internal)?
    | (x|l_|ngx_|mem_|my_|safe_|checked_)?alloc
    | (x|z|g_|my_?|safe_|crypto_|sqlite3_)?free(_usable)?
    | pool_(get_from_os|put_to_os|alloc_nocache|free_nocache) | __pool_(alloc|free)
    | operator\ (new|delete).*
    | <?(std|__gnu_cxx|alloc|core|hashbrown)::.*
    | (__rustc::)?__r(ust|dl|g)_\w*alloc\w*
    | """
    + any_runtime(lambda each: each.frames.allocator_wrappers).pattern,
    re.VERBOSE | re.IGNORECASE,
)


class AllocationSite(NamedTuple):
    method: str
    """The allocator's function, such as `calloc`; empty for weight that has no stack."""
    caller: Label
    """The first frame above the wrappers."""
    wrappers: tuple[str, ...]
    """Outermost first."""
    above: tuple[Label, ...]
    """Innermost first."""
    library: str
    """The caller's module."""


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
    used = np.unique(rows[rows > 0])
    named = label_frames(recording, used, lines=True)
    spelled = [named.labels[index] for index in named.indexes.tolist()]
    stretches = zip(used.tolist(), named.starts.tolist(), named.lengths.tolist(), strict=True)
    labels = {frame: spelled[start : start + length][::-1] for frame, start, length in stretches}
    sites, deeper = {}, []
    for stack, (leaf, *rest) in zip(known, rows.tolist(), strict=True):
        if leaf:
            callers = [label for frame in rest if frame for label in labels[frame]]
            sites[stack] = _site(_method(labels[leaf][-1].function), callers)
            if rest[-1] and depth < _MOST_DEPTH and _is_wrapper(sites[stack].caller.function):
                deeper.append(stack)
        else:
            mark = root_label(int(tree.root[stack])) or TRUNCATED
            sites[stack] = AllocationSite("", mark, (), (), mark.function)
    return sites | sites_of(recording, deeper, depth * 4) if deeper else sites


def _site(method: str, callers: list[Label]) -> AllocationSite:
    while callers and _BUILT_ON_MALLOC.fullmatch(name := _method(callers[0].function)):
        method, callers = name, callers[1:]
    if not callers:
        return AllocationSite(method, TRUNCATED, (), (), TRUNCATED.function)
    first = next((i for i, label in enumerate(callers) if not _is_wrapper(label.function)), 0)
    wrappers = tuple(label.function for label in callers[:first])[::-1]
    caller = callers[first]
    return AllocationSite(method, caller, wrappers, tuple(callers[first + 1 :]), caller.module)


@functools.lru_cache(4096)
def _method(function: str) -> str:
    if function.startswith(_GOOGLES_PREFIX):
        function = "tc" + re.sub("(?=[A-Z])", "_", function.removeprefix(_GOOGLES_PREFIX)).lower()
    if operator := _OPERATOR.fullmatch(function):
        return f"operator {operator[1]}{'[]' if operator[2] else ''}"
    name = _ALLOCATORS_PREFIX.sub("", function)
    return _OTHER_NAMES.get(name, name)


@functools.lru_cache(4096)
def _is_wrapper(function: str) -> bool:
    return bool(_WRAPPER.fullmatch(function))
