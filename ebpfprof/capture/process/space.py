"""The executable mappings of one address space."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from ebpfprof.capture.process.binaries import Binary
from ebpfprof.common.files import Segment

_CROWDED = 512


class Mapping(NamedTuple):
    start: int
    end: int
    origin: int
    """Where offset 0 of the file would be; 0 without a file."""
    binary: Binary | None
    unsettled: bool = False
    """It replaced other code a moment ago, as in a program that swaps plug-ins."""

    def continues(self, other: "Mapping") -> bool:
        return self.binary is other.binary and self.origin == other.origin

    @property
    def bias(self) -> int:
        """A run-time address minus this is its ELF address, or else its offset in the file."""
        description = self.binary.description if self.binary else None
        return self.bias_among(description.segments if description else [])

    def bias_among(self, segments: Iterable[Segment]) -> int:
        first, end = self.start - self.origin, self.end - self.origin
        # With lld a segment shares its first page with the one before: take the executable one.
        for segment in sorted(segments, key=lambda segment: not segment.executable):
            if segment.offset < end and first < segment.offset + segment.size:
                return self.origin + segment.offset - segment.address
        return self.origin


class AddressSpace:
    """Never changes, so that forks and old samples can share it. The kernel does not report
    munmap: a mapping stays until other code takes its place."""

    def __init__(self, mappings: Iterable[Mapping] = ()) -> None:
        self.mappings = tuple(mappings)

    def find(self, address: int) -> Mapping | None:
        found = self.mappings[self._overlap(address, address + 1)]
        return found[0] if found else None

    def displaced_by(self, new: Mapping) -> list[Mapping]:
        overlapped = self.mappings[self._overlap(new.start, new.end)]
        return [old for old in overlapped if not old.continues(new)]

    def plus(self, new: Mapping) -> "AddressSpace":
        """This space itself if `new` is nothing new, as after most calls of mprotect."""
        span = self._overlap(new.start, new.end)
        overlapped = self.mappings[span]
        start, end, remnants = new.start, new.end, []
        for old in overlapped:
            if old.continues(new):
                start, end = min(start, old.start), max(end, old.end)
                continue
            if old.start < new.start:
                remnants.append(old._replace(end=new.start, unsettled=True))
            if old.end > new.end:
                remnants.append(old._replace(start=new.end, unsettled=True))
        unsettled = any(old.unsettled or not old.continues(new) for old in overlapped)
        middle = [new._replace(start=start, end=end, unsettled=unsettled), *remnants]
        middle.sort(key=lambda mapping: mapping.start)
        if tuple(middle) == overlapped:
            return self
        mappings = (*self.mappings[: span.start], *middle, *self.mappings[span.stop :])
        crowded = new.binary is None and len(mappings) > _CROWDED
        return AddressSpace(_bridge_anonymous(mappings) if crowded else mappings)

    def settled(self) -> "AddressSpace":
        return AddressSpace(mapping._replace(unsettled=False) for mapping in self.mappings)

    @cached_property
    def binaries(self) -> Sequence[Binary]:
        return list({m.binary: None for m in self.mappings if m.binary})

    def _overlap(self, start: int, end: int) -> slice:
        first = bisect.bisect_right(self.mappings, start, key=lambda mapping: mapping.end)
        return slice(first, bisect.bisect_left(self.mappings, end, key=lambda m: m.start))


def _bridge_anonymous(mappings: Iterable[Mapping]) -> Iterator[Mapping]:
    """A JIT may map more pieces than a layout holds. All between two files become one."""
    for anonymous, group in itertools.groupby(mappings, lambda mapping: mapping.binary is None):
        run = list(group)
        yield from [run[0]._replace(end=run[-1].end)] if anonymous else run
