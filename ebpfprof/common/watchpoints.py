"""What the worker and the root process exchange to find the line that feeds a growing holder.

A snapshot says which words of the target to watch. The watchpoints' hits show objects being made
and entering the holder. A later snapshot says which of those objects are still there.
"""

from enum import IntEnum

import msgspec

from ebpfprof.common.arrays import I64

CONTENT_WORDS = 16


class Trigger(IntEnum):
    """What an access to a watched word means."""

    LENGTH = 0
    """A write changes the container's length."""
    POOL = 1
    """After a read, the next block is taken from the pymalloc pool that `source` points to."""
    NEXT_FREE = 2
    """After a read, the object that `source` points to is taken."""
    LINKED_LIST = 3
    """A write to a free list's head may take the object that it pointed to."""
    ARRAY = 4
    """A write that lowers a 32-bit count takes an object from the array at `source`."""

    @property
    def on_reads(self) -> bool:
        return self in (Trigger.POOL, Trigger.NEXT_FREE)


class Watchpoint(msgspec.Struct, array_like=True):
    trigger: Trigger
    address: int
    source: int
    late_position: bool = False
    """The innermost Ruby frame may still point before the instruction that allocates."""


class Tag(IntEnum):
    """What tells an entry from a later one whose object has the same address."""

    COUNT = 0
    HASH = 1
    """The entry's first word."""
    STRING_HASH = 2
    """The one in its key, which is a Python string."""


class Tail(msgspec.Struct, array_like=True):
    """How to find a container's newest entry, even after its table has moved."""

    table: int
    """The address of the pointer to the table."""
    count: int
    """The address of the number of the table's slots that have been used."""
    count_in_table: bool = False
    """Then `count` is an offset."""
    first: int = 0
    """The offset of the first entry in the table."""
    stride: int = 8
    value: int = 0
    """Its offset in an entry. The word before it, if the entry has one, is the key."""
    tag: Tag = Tag.COUNT


class Container(msgspec.Struct, array_like=True):
    length: int
    length_at: int
    tail: Tail | None
    """None if its entries are in no order."""


class Births(msgspec.Struct, array_like=True):
    """A run of hits in which no object of the watched type was made unseen. Hits have numbers."""

    addresses: I64
    """Of the last object that was made at each address."""
    born: I64
    entered: I64
    """The first hit that saw each of the container's entries, which the other columns describe."""
    tags: I64
    keys: I64
    values: I64
    hits: int
    contents: I64 | None = None
    """Lost objects enter no container. They are known again by the `CONTENT_WORDS` that were at
    each address before the window closed. These are never recorded."""


class Inquiry(msgspec.Struct):
    path: str
    type: str
    births: list[Births]


class Answer(msgspec.Struct):
    container: Container | None
    """None for lost objects."""
    watchpoints: list[Watchpoint]
    """Together they see every birth of the type. None are given if that cannot be done."""
    kept: list[list[int]]
    """For each of the inquiry's runs: the hits whose objects the container still holds."""
    lost: int = 0
    """How many objects of the type are, if the inquiry is about those."""
