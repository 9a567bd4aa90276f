"""Carries a frame along branches and jumps, which are certain, as far as the next calls."""

from bisect import bisect_right
from dataclasses import dataclass, field

from ebpfprof.arch.x86_64 import disassembly as x86_64
from ebpfprof.arch.x86_64.disassembly import Action, Step
from ebpfprof.arch.x86_64.unwind.frame import ENTRY, OUTERMOST, Contradiction, Frame, StackLost
from ebpfprof.arch.x86_64.unwind.gaps import Gap
from ebpfprof.common.unwind_rules import RuleKind
from ebpfprof.worker.unwind.table import TableBuilder

MAX_STEPS = 400_000
"""Instructions visited in one file, which bounds the time. musl's libc takes half of them."""

Frames = dict[int, tuple[Frame, int]]
"""For an instruction's address, the frame before it and its size."""


@dataclass(eq=False, slots=True)
class Region:
    """The code that can be reached from one address without coming back from a call."""

    start: int
    frames: Frames = field(default_factory=dict)
    calls: list[tuple[int, Frame]] = field(default_factory=list)
    """Where each would return to, and with what frame."""
    callees: list[int] = field(default_factory=list)
    switches: list[tuple[int, Frame]] = field(default_factory=list)
    """The end of each computed jump, and its frame."""
    joins: set["Region"] = field(default_factory=set)
    """The regions of the same function that this one runs into."""
    sources: list["Region"] = field(default_factory=list)
    """The regions of the same function that lead here."""
    confirmed: bool = False
    """Whether it leads to a return, or to known code, at the right stack height."""


Owners = dict[int, Region]
"""The region of each instruction, for the function that is being followed."""


class Explorer:
    def __init__(self, builder: TableBuilder, gaps: list[Gap], starts: list[int]) -> None:
        self.builder = builder
        self.gaps = gaps
        self.starts = set(starts)
        """The addresses at which functions are known to start."""
        self.kept: Frames = {}
        self.steps_left = MAX_STEPS
        self._transitions: dict[tuple[int, Step], tuple[Frame, Frame]] = {}
        self._distinct: dict[object, Frame] = {}
        self._gap_starts = [gap.start for gap in gaps]
        self._new_threads = {
            gap.start + match.end()
            for gap in gaps
            for match in x86_64.CLONE_CHILD.finditer(gap.code)
        }

    def gap_at(self, address: int) -> Gap | None:
        gap = self.gaps[bisect_right(self._gap_starts, address) - 1]
        return gap if 0 <= address - gap.start < len(gap.code) else None

    def explore(self, start: int, frame: Frame, owners: Owners) -> Region:
        """Raises Contradiction if the code at `start` cannot have this frame."""
        region, paths = Region(start), [(start, frame)]
        while paths:
            address, reached_with = paths.pop()
            if address not in region.frames or region.frames[address][0] is not reached_with:
                paths += self._run(address, reached_with, region, owners)
        # To take a frame down exactly before a computed jump is as good as a return.
        if frame.sp != ENTRY.sp and any(other.rule == ENTRY.rule for _, other in region.switches):
            region.confirmed = True
        return region

    def _run(
        self, address: int, frame: Frame, region: Region, owners: Owners
    ) -> list[tuple[int, Frame]]:
        """Follow instructions in a straight line. Returns where they branch and jump to."""
        gap = self.gap_at(address)
        paths: list[tuple[int, Frame]] = []
        frames, kept, starts = region.frames, self.kept, self.starts
        branch, invalid = Action.BRANCH, Action.INVALID
        for step in x86_64.steps(gap.code, gap.start, address) if gap else ():
            if address in starts and address != region.start:
                _leave(region, frame, x86_64.WORD)
                return paths
            if address in self._new_threads:
                frame = OUTERMOST
            if address in frames or address in owners or address in kept:
                known = self._join(address, region, owners)
                if frame is known or (frame := known.meet(frame)) is known:
                    return paths
            self.steps_left -= 1
            action, _, base, amount, written, size = step
            if self.steps_left < 0 or action is invalid:
                raise Contradiction
            frames[address] = frame, size
            address += size
            if action > branch:
                return paths + self._transfer(address, frame, step, region)
            if written & frame.mask or base in frame.registers:
                try:
                    frame = self._after(frame, step)
                except StackLost:
                    return paths
            if action is branch:
                paths.append((amount, frame))
        self._enter_cfi(address, frame, region)
        return paths

    def _join(self, address: int, region: Region, owners: Owners) -> Frame:
        if address in region.frames:
            return region.frames[address][0]
        if address in owners:
            region.joins.add(owners[address])
            return owners[address].frames[address][0]
        region.confirmed = True
        return self.kept[address][0]

    def _transfer(
        self, end: int, frame: Frame, step: Step, region: Region
    ) -> list[tuple[int, Frame]]:
        action, _, _, target, written, _ = step
        if action is Action.CALL:
            region.calls.append((end, self._after(frame, (action, 0, 0, 0, written, 0))))
            region.callees.append(target)
        elif action is Action.RETURN:
            if frame is OUTERMOST or frame.rule.fp_saved or frame.rule.base_saved:
                raise Contradiction
            _leave(region, frame, x86_64.WORD)
        elif action is Action.JUMP and target:
            return [(target, frame)]
        elif action is Action.JUMP:
            region.switches.append((end, frame))
        return []

    def _enter_cfi(self, address: int, frame: Frame, region: Region) -> None:
        rule = self.builder.rule_at(address)
        if rule.kind == RuleKind.NONE:
            raise Contradiction
        from_sp = rule.cfa_register == x86_64.SP and not rule.derefs
        if from_sp and rule.kind in (RuleKind.CFA, RuleKind.PLT):
            _leave(region, frame, rule.cfa_offset)

    def _after(self, frame: Frame, step: Step) -> Frame:
        """Remembered, since most functions open and close their frames in the same few ways."""
        key = (id(frame), step)
        known = self._transitions.get(key)
        if known is None:
            result = frame.after(step)
            contents = (frozenset(result.registers.items()), frozenset(result.slots.items()))
            # Holding on to `frame` keeps its id from being used again.
            known = self._transitions[key] = (self._distinct.setdefault(contents, result), frame)
        return known[0]


def _leave(region: Region, frame: Frame, height: int) -> None:
    """Go on to code that expects the CFA at `height` above the stack pointer."""
    if frame is not OUTERMOST:
        if frame.sp != -height:
            raise Contradiction
        region.confirmed = True
