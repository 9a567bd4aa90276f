"""What a snapshot says of one process's memory. It holds names from the program, and no data."""

from collections.abc import Iterable
from enum import IntEnum, StrEnum

import msgspec

from ebpfprof.common.symbols import Symbol

PROFILE = "held_space"
HOLDERS_MODULE = "[holders]"
"""The module of that profile's frames, but for the last, which is a type."""
NO_HOLDER = -1
LOST = "lost"
MAPPINGS = "anonymous mappings"
SMALL_ROOTS = "smaller holders"
"""The path that stands for all roots that hold too little to be named."""
_OWN_TYPE = 0.02
"""A type of the program's own with this share of a holder's bytes is taken for its contents."""
_MANY = 0.1
"""So is one with this share of its objects."""


class Role(IntEnum):
    """How much a type's name tells a user."""

    PLUMBING = 0
    """A container's inner part, such as the table or the nodes of a hash map."""
    BUILTIN = 1
    """A type of the language or its standard library, or a native block known only by its size."""
    OWN = 2


class Fate(StrEnum):
    HELD = "held"
    LOST = "lost"
    """Nothing points to it, and nothing will free it."""
    GARBAGE = "garbage"
    """Nothing points to it, and a collector will free it."""
    UNKNOWN = "unknown"
    """No pointer to it was found, but some memory could not be searched."""


UNHELD = {Fate.LOST: LOST, Fate.GARBAGE: "garbage", Fate.UNKNOWN: "no known holder"}
"""The paths that stand for what has no holder."""


class TypeTotal(msgspec.Struct, array_like=True):
    name: str
    role: Role
    managed: bool
    objects: int
    bytes: int


def main_type(types: Iterable[TypeTotal]) -> TypeTotal | None:
    """The type that tells a user most about what these objects are."""
    some = [each for each in types if each.bytes > 0]
    least = _OWN_TYPE * sum(each.bytes for each in some)
    many = max(_MANY * sum(each.objects for each in some), 2)
    counts = [each for each in some if each.bytes >= least or each.objects >= many]
    return max(counts or some, key=lambda each: (each.role, each.bytes), default=None)


class Origin(msgspec.Struct, array_like=True):
    """A stack that the runtime itself has noted for some of a holder's objects."""

    frames: list[Symbol]
    """Innermost first, from the function that asked for the memory."""
    type: str | None
    bytes: int
    """What the noted objects stand for."""


class Holder(msgspec.Struct, array_like=True):
    """A root, or a chain of fields from one. Its figures include those of the holders below it."""

    path: str
    """Such as `shop.orders.PENDING`. It is the holder's identity from one snapshot to the next."""
    parent: int
    """The index of the holder that it lies below, which comes before it, or `NO_HOLDER`."""
    fate: Fate
    objects: int
    bytes: int
    untouched_bytes: int
    """The part of `bytes` that is not resident."""
    types: list[TypeTotal]
    """The largest."""
    origins: list[Origin] = []
    internal: bool = False
    """It is one of the runtime's own tables."""


class HeapTotals(msgspec.Struct):
    name: str
    """Such as `glibc 2.36` or `CPython 3.11`."""
    managed: bool
    allocated_objects: int
    allocated_bytes: int
    """As the heap itself counts them: with garbage, and with pages that are not resident."""
    live_bytes: int
    """Resident, and without garbage."""
    free_bytes: int
    """The rest of the heap's resident memory."""
    remedy: str | None = None
    """How to make the heap give its free memory back."""


class Parts(msgspec.Struct):
    """Resident bytes. They add up to the process's RSS."""

    files: int = 0
    shared: int = 0
    stacks: int = 0
    native_live: int = 0
    native_free: int = 0
    managed_live: int = 0
    managed_free: int = 0
    other: int = 0


class Snapshot(msgspec.Struct):
    rss_bytes: int
    parts: Parts
    heaps: list[HeapTotals] = []
    holders: list[Holder] = []
    types: list[TypeTotal] = []
    """The largest, without garbage."""
    lost_bytes: int | None = None
    """The resident native blocks that nothing pointed to in this snapshot and the one before."""
    problems: list[str] = []
    """Sentences that say what was not read, and why."""
    cpu_ns: int = 0
    """What the profiler spent on it."""

    @property
    def awaits_second(self) -> bool:
        """It has blocks that only another snapshot can show to be lost."""
        return self.lost_bytes is None and any(each.fate == Fate.LOST for each in self.holders)
