"""What the reader of one kind of heap returns.

A runtime's reader is `read_heaps(target, module, native)` in its module or package `heap`, where
`module` holds the runtime and `native` is the list of native heaps. An allocator's reader is
`read_heaps(target)` in `snapshot/native/`. Both return a list of `Heap`, which may be empty.
Objects go by their addresses. One that is not in any heap is ignored wherever it is given.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64, Bools
from ebpfprof.common.snapshots import Holder, Role
from ebpfprof.common.symbols import Symbol
from ebpfprof.worker.snapshot.spans import Spans

INNER = ""
"""The link to a container's own plumbing, such as its table."""
ELEMENT = "[]"
"""The link to one of a container's elements or keys."""


class Unreadable(Exception):
    """The heap cannot be read. The message is a clause that says why."""


class ObjectType(NamedTuple):
    name: str
    role: Role = Role.BUILTIN


class Rank(IntEnum):
    """All that the roots of one rank reach is theirs. Within a rank, the nearest root wins."""

    NAMED = 0
    """A global, a static field, or another name in the program's own language."""
    THREAD = 1
    """A frame, task or thread-local variable that the runtime's reader knows."""
    NATIVE_GLOBAL = 2
    RUNTIME = 3
    """The runtime's own tables."""
    STACK = 4
    MAPPING = 5


class Roots(NamedTuple):
    rank: Rank
    name: Callable[[int], str]
    """The name of the root with this number. It is asked only of roots that hold much."""
    numbers: I64
    objects: I64
    """Root `numbers[i]` points to `objects[i]`. If two are equally near, the lower number wins."""
    tier: int = 0
    """Within a rank, all that the roots of a lower tier reach is theirs."""
    internal: bool = False
    """They are a runtime's own, although their rank does not say so."""


class Sample(NamedTuple):
    """An object whose allocating stack the runtime has noted."""

    address: int
    frames: tuple[Symbol, ...]
    """Innermost first, from the function that asked for the memory."""
    bytes: int
    """What it stands for."""


@dataclass(kw_only=True)
class Heap:
    """A reader overrides the methods that it has an answer for."""

    name: str
    """With its version, such as `glibc 2.36`."""
    managed: bool
    spans: Spans
    """All memory that the heap owns, in use or free. What lies between its objects is not searched
    for pointers. A native block that overlaps a managed heap's spans becomes a part of that."""
    addresses: I64
    """Of the allocated objects, in ascending order: where pointers to them point."""
    sizes: np.ndarray
    """What each takes, with its header. Any integer dtype will do, here and below."""
    scanned: np.ndarray | None = None
    """How many bytes from its address are searched for pointers, or None for no search at all."""
    types: np.ndarray
    """Indexes of `type_table`."""
    type_table: Sequence[ObjectType]
    interior: bool = True
    """A pointer to any byte of an object holds it, and so does a tagged one."""
    moves: bool = False
    """Its objects may have moved by now, so only the stacks are searched for pointers to them."""
    stacks_searched: bool = False
    """Its roots include what the stacks hold, so they are not searched for it again."""
    edges: Iterable[tuple[I64, I64]] = ()
    """Batches of objects, and of what each points to, besides what the search finds."""
    roots: Sequence[Roots] = ()
    """Besides the binaries' variables, the stacks and unknown mappings, which are all searched."""
    hidden: Spans = field(default_factory=Spans.of)
    """Other memory that must not be searched, such as the allocator's own lists."""
    deferred: I64 = field(default_factory=lambda: np.zeros(0, np.int64))
    """Objects of any heap, such as code and threads, through which everything is connected. They
    hold only what no root up to `Rank.RUNTIME` reaches in another way."""
    samples: Sequence[Sample] = ()
    holders: Sequence[Holder] = ()
    """For memory that is known only by its totals. It counts as live. `parent` is an index here."""

    def link(self, parent: int, child: int) -> str | None:
        """How one of its objects holds another: `.field`, `INNER` or `ELEMENT`. It reads the
        memory again. None, if that is unknown or no longer so, ends the holder's path."""
        return None

    def size_now(self, address: int) -> int:
        """The bytes to search, if an object that `addresses` lacks now starts here; else 0.

        Otherwise a list that has got a new head meanwhile would seem to have no holder.
        """
        return 0

    def leaked(self, unreached: I64, pointers: I64) -> Bools:
        """Of managed objects that no root reaches: those that the collector will never free.

        `pointers` is the number of pointers to each that were found.
        """
        return np.zeros(len(unreached), np.bool_)

    def remedy(self, free_bytes: int) -> str | None:
        """A sentence on how to make the heap give back this resident, free memory."""
        return None
