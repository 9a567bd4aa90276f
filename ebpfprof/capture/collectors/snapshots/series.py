"""The snapshots of one process, thinned out so that they stay spread over all its time."""

from ebpfprof.common.snapshots import NO_HOLDER, Fate, Holder, Snapshot, TypeTotal
from ebpfprof.recording.memory_facts import HolderHistory, MemoryHistory, TypeHistory

_MOST_SNAPSHOTS = 18
_LEAST_CHANGE = 4096


class Series:
    def __init__(self) -> None:
        self.times: list[int] = []
        self._snapshots: list[Snapshot] = []
        self.has_latest = False
        """The last that was added has been kept."""

    def add(self, time_ns: int, snapshot: Snapshot) -> None:
        """One that lacks a heap or the holders is left out, as it would end their verdicts."""
        self.has_latest = not self._snapshots or _kinds(snapshot) >= _kinds(self._snapshots[-1])
        if not self.has_latest:
            return
        self.times.append(time_ns)
        self._snapshots.append(snapshot)
        if len(times := self.times) > _MOST_SNAPSHOTS:
            closest = min(range(1, len(times) - 2), key=lambda n: times[n + 1] - times[n - 1])
            del times[closest], self._snapshots[closest]

    @property
    def last_is_torn(self) -> bool:
        """The one before it is more complete, and tells a user more."""
        before, last = [self._snapshots[0], *self._snapshots][-2:]
        return len(last.problems) > len(before.problems)

    def rising(self) -> list[int]:
        """The latest snapshot's holders that have grown twice in a row, the fastest first."""
        if len(self._snapshots) < 3:
            return []
        first, middle = ({h.path: h.bytes for h in s.holders[::-1]} for s in self._snapshots[-3:-1])
        gains = {
            number: holder.bytes - first.get(holder.path, 0)
            for number, holder in enumerate(self._snapshots[-1].holders)
            if holder.fate != Fate.GARBAGE
            and first.get(holder.path, 0) < middle.get(holder.path, 0) < holder.bytes
        }
        return sorted((n for n in gains if gains[n] >= _LEAST_CHANGE), key=lambda n: -gains[n])

    def history(self, process: int) -> MemoryHistory:
        by_path = [{h.path: h for h in each.holders[::-1]} for each in self._snapshots]
        # One torn snapshot must not hide a holder.
        parents = {
            holder.path: None if holder.parent == NO_HOLDER else each.holders[holder.parent].path
            for each in self._snapshots[-2:]
            for holder in each.holders
            if holder.fate != Fate.GARBAGE and holder.bytes
        }
        holders = (_history(p, parents[p], [own.get(p) for own in by_path]) for p in parents)
        parts = [each.parts for each in self._snapshots]
        return MemoryHistory(process, self.times, parts, list(filter(None, holders)))


def _kinds(snapshot: Snapshot) -> set[bool | None]:
    """Whether each of its heaps is managed, and None if it has holders."""
    has_holders = any(each.fate == Fate.HELD and each.bytes for each in snapshot.holders)
    return {heap.managed for heap in snapshot.heaps} | ({None} if has_holders else set())


def _history(path: str, parent: str | None, seen: list[Holder | None]) -> HolderHistory | None:
    sizes = [each.bytes if each else None for each in seen]
    resident = [each.bytes - each.untouched_bytes if each else None for each in seen]
    if max(_spread(sizes), _spread(resident)) < _LEAST_CHANGE:
        return None
    latest = next(filter(None, reversed(seen)))
    by_name = [{total.name: total for total in each.types} if each else {} for each in seen]
    types = [
        _type_history(total, [own.get(total.name) for own in by_name]) for total in latest.types
    ]
    return HolderHistory(path, parent, latest.fate, sizes, resident, types, latest.internal)


def _type_history(latest: TypeTotal, seen: list[TypeTotal | None]) -> TypeHistory:
    objects = [each.objects if each else None for each in seen]
    sizes = [each.bytes if each else None for each in seen]
    return TypeHistory(latest.name, latest.role, latest.managed, objects, sizes)


def _spread(sizes: list[int | None]) -> int:
    known = [size for size in sizes if size is not None]
    return max(known) - min(known)
