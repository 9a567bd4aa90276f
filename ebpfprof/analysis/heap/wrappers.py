"""Tells which of an allocator's callers only serve their own callers.

The worker has read from each frame's code whether it passes the block on or keeps it: see
worker/sites/wrappers.py. Names decide only where the code has not, as in an old recording.
"""

import functools
import re
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from ebpfprof.common.runtimes import any_runtime
from ebpfprof.common.symbols import BlockUse
from ebpfprof.recording.labels import Label

_Name = Enum("_Name", "ENTRY LIBRARY COPIER CUSTOMARY OTHER")
_NAMES = {
    # A language allocates through these, so whatever they call is part of its allocator.
    _Name.ENTRY: r"""
          operator\ (new|delete).* | std::allocator_traits(<.*>)?::(de)?allocate
        | (__rustc::)?__r(ust|dl|g)_\w*alloc\w* | alloc::alloc::(de|re)?alloc(_zeroed)?
        | <.*\ as\ (core|std)::alloc::[\w:]*Alloc(ator)?>::\w+""",
    # Containers and runtimes, which allocate for the line that uses them.
    _Name.LIBRARY: r"<*(std|__gnu_cxx|alloc|core|hashbrown)::.*"
    + r" | <[^:]*\ as\ (std|alloc|core)::.* | <(\[\w+\]|str)>::.* | "
    + any_runtime(lambda each: each.frames.allocator_wrappers).pattern,
    _Name.COPIER: r"\w*(strn?|mem)dup(_n|_internal|_impl|_or_die|_safe|_checked|_wrapper)?",
    _Name.CUSTOMARY: r"""
          \w*(malloc|[^a-z]calloc|realloc|memalign|zalloc)
             (array|0|_n|0_n|_usable|_usable_internal|_internal|_impl|_or_die|_safe|_checked|_wrapper)?
        | (x|z|ztry|k|my|sqlite3)?calloc(_usable|_usable_internal)?
        | (x|l_|ngx_|mem_|my_|safe_|checked_)?alloc
        | (x|z|g_|my_?|safe_|crypto_|sqlite3_)?free(_usable)?
        | pool_(get_from_os|put_to_os|alloc_nocache|free_nocache) | __pool_(alloc|free)""",
}


class Caller(NamedTuple):
    label: Label
    use: int
    """A `BlockUse`."""


def count_wrappers(callers: Sequence[Caller], *, allocates: bool) -> int:
    """The callers come innermost first. A call that frees has no result to follow."""
    names = [_kind_of(caller.label.function) for caller in callers]
    beneath = names.index(_Name.ENTRY) if _Name.ENTRY in names else 0
    has_block = allocates
    for index in range(beneath, len(callers)):
        name, use = names[index], callers[index].use if has_block else BlockUse.UNKNOWN
        if name is _Name.LIBRARY:
            has_block = False  # What a container returns is not the block.
        is_site = use == BlockUse.KEEPS if name is _Name.CUSTOMARY else use != BlockUse.PASSES_ON
        if is_site and name in (_Name.CUSTOMARY, _Name.OTHER):
            return index
    return len(callers)


@functools.lru_cache(4096)
def _kind_of(function: str) -> _Name:
    flags = re.VERBOSE | re.IGNORECASE
    return next(
        (k for k, names in _NAMES.items() if re.fullmatch(names, function, flags)), _Name.OTHER
    )
