"""Adds memory up by its owner, and turns the totals into holders."""

from collections.abc import Iterator
from enum import IntEnum

import numpy as np

from ebpfprof.common.arrays import I64, Bools
from ebpfprof.common.snapshots import NO_HOLDER, Fate, Holder, Role, TypeTotal
from ebpfprof.worker.snapshot.memory import Memory

OTHERS = "smaller processes and tables"
_MOST_OWNERS = 150
_LEAST_BYTES = 4096
_LEAST_NOTED = 1 << 20


class Part(IntEnum):
    HEAP = 0
    MAILBOX = 1
    ROWS = 2
    BINARIES = 3


_TYPES = {
    Part.HEAP: "process",
    Part.MAILBOX: "message",
    Part.ROWS: "ETS object",
    Part.BINARIES: "binary",
}


class Tally:
    def __init__(self, memory: Memory) -> None:
        self._resident = memory.residency.anonymous
        self.largest = sum(r.end - r.start for r in memory.regions if r.writable)
        """No honest size is larger."""
        self._numbers: dict[str, int] = {}
        self._totals = np.zeros((0, len(Part), 3))
        """By owner and part: objects, bytes, and bytes that are not resident."""
        self._estimated: set[int] = set()
        self.skipped = 0
        """Processes and tables that made no sense."""

    def owner(self, name: str) -> int:
        return self._numbers.setdefault(name, len(self._numbers))

    def fit(self, addresses: I64, sizes: I64) -> Bools:
        """Whether these could be blocks of memory."""
        fits: Bools = (addresses > 0) & (addresses < 1 << 56) & (addresses % 8 == 0)
        return fits & (sizes >= 0) & (sizes <= self.largest)

    def absent(self, addresses: I64, sizes: I64) -> I64:
        return sizes - self._resident.covered(addresses, addresses + sizes)

    def add(self, part: Part, owners: I64, *amounts: np.ndarray) -> None:
        """The amounts are objects, bytes and perhaps untouched bytes, for each of the owners."""
        count = len(self._numbers)
        self._totals = np.pad(self._totals, ((0, count - len(self._totals)), (0, 0), (0, 0)))
        for column, each in enumerate(amounts):
            self._totals[:, part, column] += np.bincount(owners, each, count)

    def holders(self) -> list[Holder]:
        names, totals = list(self._numbers), self._totals.round().astype(np.int64)
        sizes = totals[:, :, 1].sum(axis=1)
        largest = (-sizes).argsort(kind="stable")[:_MOST_OWNERS]
        largest = largest[sizes[largest] >= _LEAST_BYTES]
        holders = [_holder(OTHERS, NO_HOLDER, np.delete(totals, largest, 0).sum(axis=0))]
        for owner in largest.tolist():
            name, own, above = names[owner], totals[owner], len(holders)
            holders.append(_holder(name, NO_HOLDER, own))
            for part in (part for part in Part if own[part, 1] and part != Part.ROWS):
                alone = own * (np.arange(len(Part)) == part)[:, None]
                holders.append(_holder(f"{name}: {part.name.lower()}", above, alone))
        return holders

    def estimate(self, owners: I64, sizes: np.ndarray) -> None:
        """Notes bytes that were not all seen."""
        self._estimated.update(np.flatnonzero(np.bincount(owners, sizes) > _LEAST_NOTED).tolist())

    def problems(self) -> Iterator[str]:
        if self.skipped:
            yield "Some Erlang processes or tables were damaged or ending, and were not read."
        for name in sorted(name for name, n in self._numbers.items() if n in self._estimated)[:3]:
            yield f"The size of {name} is in part an estimate: there was too much to read."


def _holder(path: str, parent: int, parts: I64) -> Holder:
    types = [
        TypeTotal(_TYPES[part], Role.BUILTIN, True, *parts[part, :2].tolist())
        for part in Part
        if parts[part, 1]
    ]
    objects, size, untouched = parts.sum(axis=0).tolist()
    types.sort(key=lambda total: -total.bytes)
    return Holder(path, parent, Fate.HELD, objects, size, untouched, types)
