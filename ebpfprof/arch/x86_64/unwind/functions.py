"""Follows functions without CFI through their calls, and keeps the frames of which it is sure.

Nothing says whether a call returns. The bytes after one that does not belong to other code, with
another frame. So each call starts a region that must fit what is known, and where there is cause
for doubt, must lead to a return at the right stack height.
"""

from collections import Counter, deque
from collections.abc import Iterator
from enum import Enum, auto

from ebpfprof.arch.x86_64 import disassembly as x86_64
from ebpfprof.arch.x86_64.unwind.frame import ENTRY, OUTERMOST, Contradiction, Frame, RegisterLost
from ebpfprof.arch.x86_64.unwind.gaps import Gap
from ebpfprof.arch.x86_64.unwind.regions import Explorer, Owners, Region
from ebpfprof.worker.unwind.table import Range

MAX_ABI_VIOLATIONS = 32
THUNK_INSTRUCTIONS = 6


class Proof(Enum):
    """What it takes to believe that the code at an address has a given frame."""

    NOTHING = auto()
    THUNK = auto()
    """As for CALL, or else just a few instructions and a computed jump."""
    CALL = auto()
    """As for RETURN, or else a call with the stack aligned."""
    RETURN = auto()
    """A way to a return, or to known code, at the right stack height."""


class FunctionFollower:
    def __init__(self, explorer: Explorer) -> None:
        self.explorer = explorer
        self.pending = deque(sorted(explorer.starts))
        """Functions that are yet to be followed."""
        self.switches: dict[int, Frame] = {}
        """The frame at the end of each computed jump."""
        self._disputed: set[int] = set()
        self._functions: Counter[int] = Counter()
        self._violations: Counter[int] = Counter()

    def is_foreign(self, gap: Gap) -> bool:
        """Whether the code has a calling convention of its own, as V8's built-in functions do."""
        return self._violations[gap.start] > MAX_ABI_VIOLATIONS + self._functions[gap.start] // 2

    def follow(self, start: int, frame: Frame, proof: Proof) -> bool:
        """Follow a function from one address. Returns whether its frames were kept."""
        gap = self.explorer.gap_at(start)
        if gap is None or self.is_foreign(gap):
            return False
        try:
            first = self.explorer.explore(start, frame, {})
        except Contradiction as error:
            self._violations[gap.start] += isinstance(error, RegisterLost) and frame is ENTRY
            return False
        if proof is not Proof.NOTHING and _is_misaligned(first):
            return False
        if proof is Proof.RETURN and start in self._disputed and not first.confirmed:
            return False
        regions, doubtful = self._explore_after_calls(first)
        _confirm_sources(regions)
        if not _is_proved(proof, first, in_doubt=first in doubtful):
            return False
        self._functions[gap.start] += frame is ENTRY
        for region in regions:
            if region is first or region.confirmed or region not in doubtful:
                self._keep(region)
            else:
                self._disputed.update(region.frames)
        return True

    def ranges(self) -> Iterator[Range]:
        start, end, rule = 0, 0, ENTRY.rule
        for address, (frame, size) in [*sorted(self.explorer.kept.items()), (-1, (ENTRY, 0))]:
            if address != end or frame.rule is not rule:
                if (gap := self.explorer.gap_at(start)) and not self.is_foreign(gap):
                    yield start, end, rule
                start, rule = address, frame.rule
            end = address + size

    def _keep(self, region: Region) -> None:
        explorer = self.explorer
        explorer.kept.update(region.frames)
        self.switches.update(region.switches)
        callees = {c for c in region.callees if c not in explorer.starts and explorer.gap_at(c)}
        explorer.starts |= callees
        self.pending += sorted(callees)

    def _explore_after_calls(self, first: Region) -> tuple[list[Region], set[Region]]:
        """All regions of a function, and those that may follow a call that never returns."""
        regions, doubtful, callees = [first], set(), set(first.callees)
        owners = dict.fromkeys(first.frames, first)
        usual_sp = max((frame.sp or 0 for _, frame in first.calls), default=0)
        unexplained = False
        for caller in regions:
            for address, frame in caller.calls:
                landing = self._landing(address, frame)
                if landing is None or landing in callees:
                    continue
                region = self._try(address, frame, owners)
                if region is None or (_is_aligned(frame) and _is_misaligned(region)):
                    unexplained = unexplained or not self._starts_other_code(landing, owners)
                    continue
                # The cold parts of many functions lie together before them. Most end in a call.
                is_cold = address < first.start
                # Arguments that were pushed for a call are popped, if it returns.
                later = [frame, *(other for _, other in region.calls + region.switches)]
                keeps_arguments = all((other.sp or 0) < usual_sp for other in later)
                if caller in doubtful or is_cold or keeps_arguments or _is_opening(landing, region):
                    doubtful.add(region)
                region.sources.append(caller)
                for joined in region.joins:
                    joined.sources.append(region)
                owners.update(dict.fromkeys(region.frames, region))
                callees.update(region.callees)
                regions.append(region)
        return regions, set(regions) if unexplained else doubtful

    def _landing(self, address: int, frame: Frame) -> int | None:
        """The first real instruction after a call, unless the function plainly ends there."""
        gap = self.explorer.gap_at(address)
        if gap is None:
            return None
        landing = gap.past_padding(address)
        ends = landing == gap.end or landing in self.explorer.starts
        return None if ends or (frame is OUTERMOST and landing != address) else landing

    def _try(self, address: int, frame: Frame, owners: Owners) -> Region | None:
        try:
            return self.explorer.explore(address, frame, owners)
        except Contradiction:
            return None

    def _starts_other_code(self, address: int, owners: Owners) -> bool:
        """Whether a contradiction after a call is explained by that call's not returning."""
        if address in owners or address in self.explorer.kept:
            return True
        return self._try(address, ENTRY, owners) is not None


def _confirm_sources(regions: list[Region]) -> None:
    confirmed = [region for region in regions if region.confirmed]
    for region in confirmed:
        for source in region.sources:
            if not source.confirmed:
                source.confirmed = True
                confirmed.append(source)


def _is_proved(proof: Proof, first: Region, in_doubt: bool) -> bool:
    if proof is Proof.NOTHING or first.confirmed:
        return True
    if proof is Proof.RETURN or in_doubt:
        return False
    if first.calls:
        return any(frame.sp is not None for _, frame in first.calls)
    return proof is Proof.THUNK and bool(first.switches) and len(first.frames) <= THUNK_INSTRUCTIONS


def _is_opening(address: int, region: Region) -> bool:
    """Whether this may be a function whose computed jump comes before any contradiction can."""
    if region.calls or not region.switches or region.switches[0][1] is OUTERMOST:
        return False
    sp = region.frames[address][0].sp if address in region.frames else None
    return address % x86_64.CODE_ALIGNMENT == 0 or any(f.sp != sp for _, f in region.switches)


def _is_misaligned(region: Region) -> bool:
    """The sign of a wrong frame. Compilers do misalign calls to leaves, so other evidence wins."""
    if region.confirmed or region.joins:
        return False
    return not all(_is_aligned(frame) for _, frame in region.calls)


def _is_aligned(frame: Frame) -> bool:
    return (frame.sp or 0) % x86_64.CALL_ALIGNMENT == 0
