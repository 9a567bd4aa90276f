"""What one snapshot says the memory holds."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import msgspec

from ebpfprof.common.snapshots import (
    NO_HOLDER,
    Fate,
    HeapTotals,
    Holder,
    Parts,
    Role,
    Snapshot,
    TypeTotal,
    main_type,
)

_MOST_ROWS = 100
_OWN_ROW = 0.1
"""A field with this share of what its root holds is listed apart from it."""


class HolderRow(msgspec.Struct):
    held_by: str
    type: str | None
    objects: int
    bytes: int


class HolderNode(HolderRow):
    """With all that lies below it."""

    fate: Fate
    below: list["HolderNode"]


class TypeRow(msgspec.Struct):
    type: str
    heap: str
    objects: int
    bytes: int


class MemoryContents(msgspec.Struct):
    pid: int
    name: str
    time_s: float | None
    """In a recording, when the snapshot was taken."""
    rss_bytes: int
    lost_bytes: int | None
    lost_managed_bytes: int
    parts: Parts
    holders: list[HolderRow]
    """No object is in two rows, and none that nothing holds is in any."""
    holder_tree: list[HolderNode]
    types: list[TypeRow]
    heaps: list[HeapTotals]
    problems: list[str]


def heap_kind(managed: bool) -> str:
    return "managed" if managed else "native"


def types_without(holder: Holder, others: Iterable[Holder]) -> list[TypeTotal]:
    objects, sizes = Counter[str](), Counter[str]()
    for each in (each for other in others for each in other.types):
        objects[each.name] += each.objects
        sizes[each.name] += each.bytes
    return [
        TypeTotal(t.name, t.role, t.managed, t.objects - objects[t.name], t.bytes - sizes[t.name])
        for t in holder.types
    ]


def contents(
    pid: int, name: str, snapshot: Snapshot, time_s: float | None = None
) -> MemoryContents:
    holders, below = snapshot.holders, defaultdict[int, list[int]](list)
    for number in sorted(range(len(holders)), key=lambda number: -holders[number].bytes):
        if holders[number].bytes:
            below[holders[number].parent].append(number)
    rows: list[HolderRow] = []

    def listed(number: int, least: float) -> list[Holder]:
        """Adds its rows, and returns the topmost holders that have one."""
        holder = holders[number]
        large = (child for child in below[number] if holders[child].bytes >= least)
        apart = [each for child in large for each in listed(child, least)]
        if holder.path.endswith("[]"):
            return apart
        size = holder.bytes - sum(each.bytes for each in apart)
        count = holder.objects - sum(each.objects for each in apart)
        rows.append(HolderRow(holder.path, _name(types_without(holder, apart)), count, size))
        return [holder]

    def node(number: int) -> HolderNode:
        each, children = holders[number], list(map(node, below[number]))
        figures = each.objects, each.bytes
        return HolderNode(each.path, _name(each.types), *figures, each.fate, children)

    for top in (top for top in below[NO_HOLDER] if holders[top].fate == Fate.HELD):
        listed(top, _OWN_ROW * holders[top].bytes)
    return MemoryContents(
        pid,
        name,
        time_s,
        snapshot.rss_bytes,
        snapshot.lost_bytes,
        sum(t.bytes for h in holders if h.fate == Fate.LOST for t in h.types if t.managed),
        snapshot.parts,
        sorted((row for row in rows if row.bytes), key=lambda row: -row.bytes)[:_MOST_ROWS],
        list(map(node, below[NO_HOLDER][:_MOST_ROWS])),
        [TypeRow(t.name, heap_kind(t.managed), t.objects, t.bytes) for t in snapshot.types],
        snapshot.heaps,
        snapshot.problems,
    )


def _name(types: list[TypeTotal]) -> str | None:
    found = main_type(types)
    return found.name if found and (found.role != Role.PLUMBING or len(types) == 1) else None
