"""Follows the control flow of code without CFI, and keeps the frames of which it is sure.

Branches and jumps are certain. That a call returns is not, so the code after each call is a region
of its own, which is dropped if it contradicts itself or what is known.
"""

from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from ebpfprof.binary import x86_64
from ebpfprof.binary.rules import Kind
from ebpfprof.binary.unwind.frame import (
    ENTRY,
    OUTERMOST,
    Contradiction,
    Frame,
    RegisterLost,
    StackLost,
    after,
    meet,
)
from ebpfprof.binary.unwind.gaps import Gap
from ebpfprof.binary.unwind.table import Range, TableBuilder
from ebpfprof.binary.x86_64 import Action, Step

MAX_STEPS = 400_000
"""About a second's work. musl's libc takes half of it."""
FEW_OFFENCES = 32


class Proof(Enum):
    """What it takes to believe that the code at an address has a given frame."""

    NOTHING = auto()
    CALL = auto()
    """As for RETURN, or else a call with the stack aligned."""
    RETURN = auto()
    """A way to a return, or to known code, at the right stack height."""


@dataclass(eq=False, slots=True)
class Region:
    """The code that can be reached from one address without coming back from a call."""

    frames: dict[int, tuple[Frame, int]] = field(default_factory=dict)
    """Before each instruction, with its size."""
    calls: list[tuple[int, Frame]] = field(default_factory=list)
    """Where each would return to, and with what frame."""
    callees: list[int] = field(default_factory=list)
    switches: list[tuple[int, Frame]] = field(default_factory=list)
    joins: set[int] = field(default_factory=set)
    """Instructions of other regions at which this one ends."""
    sources: list["Region"] = field(default_factory=list)
    """The regions of the same function that lead here."""
    confirmed: bool = False
    """Whether it has a `Proof.RETURN`."""


class Flow:
    def __init__(self, builder: TableBuilder, gaps: list[Gap], starts: list[int]) -> None:
        self.builder = builder
        self.gaps = gaps
        self.frames: dict[int, tuple[Frame, int]] = {}
        self.starts = set(starts)
        self.pending = deque(starts)
        """Functions that are yet to be followed."""
        self.switches: dict[int, Frame] = {}
        """The frame at each computed jump."""
        self.steps_left = MAX_STEPS
        self.disassembler = x86_64.Disassembler()
        self._transitions: dict[tuple[int, Step], tuple[Frame, Frame]] = {}
        self._distinct: dict[object, Frame] = {}
        self._functions: Counter[int] = Counter()
        self._offences: Counter[int] = Counter()
        self._gap_starts = [gap.start for gap in gaps]
        self._new_threads = {
            gap.start + match.end()
            for gap in gaps
            for match in x86_64.CLONE_CHILD.finditer(gap.code)
        }

    def gap_at(self, address: int) -> Gap | None:
        gap = self.gaps[bisect_right(self._gap_starts, address) - 1]
        return gap if 0 <= address - gap.start < len(gap.code) else None

    def is_foreign(self, gap: Gap) -> bool:
        """Whether the code has a calling convention of its own, as V8's built-in functions do."""
        return self._offences[gap.start] > FEW_OFFENCES + self._functions[gap.start] // 2

    def follow(self, start: int, frame: Frame, proof: Proof) -> bool:
        """Follow a function from one address. Returns whether its frames were kept."""
        gap = self.gap_at(start)
        if gap is None or self.is_foreign(gap):
            return False
        owners: dict[int, Region] = {}
        try:
            first = self._explore(start, frame, owners, aligned=proof is not Proof.NOTHING)
        except Contradiction as error:
            self._offences[gap.start] += isinstance(error, RegisterLost) and frame is ENTRY
            return False
        regions, doubtful = self._explore_after_calls(start, first, owners)
        confirmed = [region for region in regions if region.confirmed]
        for region in confirmed:
            for source in region.sources:
                if not source.confirmed:
                    source.confirmed = True
                    confirmed.append(source)
        calls_prove = proof is Proof.CALL and not doubtful.issuperset(regions) and bool(first.calls)
        if not (proof is Proof.NOTHING or first.confirmed or calls_prove):
            return False
        self._functions[gap.start] += frame is ENTRY
        for region in regions:
            if region is first or region.confirmed or region not in doubtful:
                self.frames.update(region.frames)
                self.switches.update(region.switches)
                callees = {c for c in region.callees if c not in self.starts and self.gap_at(c)}
                self.starts |= callees
                self.pending += sorted(callees)
        return True

    def ranges(self) -> Iterator[Range]:
        start, end, rule = 0, 0, ENTRY.rule
        for address in sorted(self.frames):
            frame, size = self.frames[address]
            if address != end or frame.rule is not rule:
                yield start, end, rule
                start, rule = address, frame.rule
            end = address + size
        yield start, end, rule

    def _explore_after_calls(
        self, start: int, first: Region, owners: dict[int, Region]
    ) -> tuple[list[Region], set[Region]]:
        """All regions of a function, and those that may follow a call that never returns."""
        regions, doubtful, callees = [first], set(), set(first.callees)
        owners.update(dict.fromkeys(first.frames, first))
        in_doubt = False
        usual_sp = max((frame.sp or 0 for _, frame in first.calls), default=0)
        for caller in regions:
            for address, frame in caller.calls:
                gap = self.gap_at(address)
                landing = gap.past_padding(address) if gap else address
                if (
                    gap is None
                    or landing == gap.end
                    or landing in self.starts
                    or landing in callees
                ):
                    continue
                if frame is OUTERMOST and landing != address:
                    continue
                try:
                    region = self._explore(address, frame, owners, aligned=_is_aligned(frame))
                except Contradiction:
                    in_doubt = in_doubt or not self._starts_other_code(landing, owners)
                    continue
                # Cold parts of many functions lie together before them, and most end in a call.
                if address < start or caller in doubtful or _may_start_function(landing, region):
                    doubtful.add(region)
                # Arguments that were pushed for a call are popped, if it returns.
                later = [other.sp or 0 for _, other in region.calls + region.switches]
                if max([frame.sp or 0, *later]) < usual_sp:
                    doubtful.add(region)
                region.sources.append(caller)
                for join in region.joins:
                    owners[join].sources.append(region)
                owners.update(dict.fromkeys(region.frames, region))
                callees.update(region.callees)
                regions.append(region)
        return regions, set(regions) if in_doubt else doubtful

    def _starts_other_code(self, address: int, owners: dict[int, Region]) -> bool:
        """Whether a contradiction after a call is explained by that call's not returning."""
        if address in owners or address in self.frames:
            return True
        try:
            self._explore(address, ENTRY, owners, aligned=False)
        except Contradiction:
            return False
        return True

    def _explore(
        self, start: int, frame: Frame, owners: dict[int, Region], aligned: bool
    ) -> Region:
        region = Region()
        paths = [(start, frame)]
        while paths:
            address, frame = paths.pop()
            if address not in region.frames or region.frames[address][0] is not frame:
                self._run(address, frame, region, owners, paths, start)
        if aligned and not all(_is_aligned(frame) for _, frame in region.calls):
            if not region.confirmed and not region.joins:
                raise Contradiction
        return region

    def _run(
        self,
        address: int,
        frame: Frame,
        region: Region,
        owners: dict[int, Region],
        paths: list[tuple[int, Frame]],
        start: int,
    ) -> None:
        """Follow instructions in a straight line."""
        gap = self.gap_at(address)
        frames, kept, starts = region.frames, self.frames, self.starts
        branch, invalid = Action.BRANCH, Action.INVALID
        for step in self.disassembler.steps(gap.code, gap.start, address) if gap else ():
            if address in starts and address != start:
                self._leave(frame, ENTRY.rule.cfa_offset, region)
                return
            if address in self._new_threads:
                frame = OUTERMOST
            if address in frames or address in owners or address in kept:
                if address in frames:
                    known = frames[address][0]
                elif address in owners:
                    known = owners[address].frames[address][0]
                    region.joins.add(address)
                else:
                    known = kept[address][0]
                    region.confirmed = True
                if frame is known or (frame := meet(known, frame)) is known:
                    return
            self.steps_left -= 1
            action, _, base, amount, written, size = step
            if self.steps_left < 0 or action is invalid:
                raise Contradiction
            frames[address] = frame, size
            address += size
            if action < branch:
                if written & frame.mask or base in frame.registers:
                    try:
                        frame = self._after(frame, step)
                    except StackLost:
                        return
                continue
            if action is branch and not written & frame.mask:
                paths.append((amount, frame))
                continue
            frame = self._after(frame, (action, 0, 0, 0, written, 0))
            if action is Action.CALL:
                region.calls.append((address, frame))
                region.callees.append(amount)
            elif action is Action.RETURN:
                if frame is OUTERMOST or frame.rule.fp_saved or frame.rule.base_saved:
                    raise Contradiction
                self._leave(frame, x86_64.WORD, region)
            elif amount:
                paths.append((amount, frame))
            elif action is Action.JUMP:
                region.switches.append((address, frame))
            if action is not Action.BRANCH:
                return
        rule = self.builder.rule_at(address)
        if rule.kind == Kind.NONE:
            raise Contradiction
        if rule.kind in (Kind.CFA, Kind.PLT) and (rule.cfa_register, rule.derefs) == (x86_64.SP, 0):
            self._leave(frame, rule.cfa_offset, region)

    def _after(self, frame: Frame, step: Step) -> Frame:
        """Most functions open and close their frames in the same few ways."""
        key = (id(frame), step)
        known = self._transitions.get(key)
        if known is None:
            result = after(frame, step)
            contents = (frozenset(result.registers.items()), frozenset(result.slots.items()))
            # Holding on to `frame` keeps its id from being used again.
            known = self._transitions[key] = (self._distinct.setdefault(contents, result), frame)
        return known[0]

    def _leave(self, frame: Frame, height: int, region: Region) -> None:
        """Go on to code that expects the CFA at `height` above the stack pointer."""
        if frame is not OUTERMOST:
            if frame.sp != -height:
                raise Contradiction
            region.confirmed = True


def _may_start_function(address: int, region: Region) -> bool:
    """A function that opens with a computed jump gets no chance to contradict a wrong frame."""
    if region.calls or not region.switches:
        return False
    sp = region.frames[address][0].sp if address in region.frames else None
    return address % x86_64.CODE_ALIGNMENT == 0 or any(f.sp != sp for _, f in region.switches)


def _is_aligned(frame: Frame) -> bool:
    return (frame.sp or 0) % x86_64.CALL_ALIGNMENT == 0
