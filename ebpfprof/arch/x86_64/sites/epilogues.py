"""Finds cheap stand-ins for a return instruction, which the kernel would have to single-step."""

from collections import defaultdict
from typing import NamedTuple

from ebpfprof.arch.x86_64.sites.body import Body
from ebpfprof.arch.x86_64.sites.instructions import Flow, Instruction

MAX_EPILOGUE = 24


class Passage(NamedTuple):
    instruction: Instruction
    condition: int | None
    """The condition code under which it leads on; None if it always does."""
    result: str | None
    """The register that holds the function's result there, if one does."""


class Endings:
    def __init__(self, body: Body) -> None:
        instructions = body.instructions.values()
        jumps = [i for i in instructions if i.flow in (Flow.BRANCH, Flow.JUMP)]
        self._start = body.start
        self._before = {instruction.end: instruction for instruction in instructions}
        self._jumps_to: defaultdict[int, list[Instruction]] = defaultdict(list)
        for jump in jumps:
            self._jumps_to[jump.target].append(jump)
        # A switch may jump to any instruction.
        self.traceable = all(jump in body.leaving for jump in self._jumps_to[0])

    def leading_to(self, way_out: Instruction) -> list[Passage]:
        """Each call that leaves there passes one of these, and calls nothing after it."""
        result = "rax" if way_out.flow is Flow.RETURN else None
        if way_out.emulated or way_out.flow is Flow.BRANCH or not self.traceable:
            return [Passage(way_out, way_out.condition, result)]
        return self._ways_into(way_out, result, MAX_EPILOGUE)

    def predecessors(self, here: Instruction) -> list[tuple[Instruction, int | None]]:
        """What can run just before it; a branch comes with the condition for leading there."""
        found = [(jump, jump.condition) for jump in self._jumps_to[here.address]]
        if previous := self._falling_into(here):
            found.append((previous, None if previous.condition is None else previous.condition ^ 1))
        return found

    def _ways_into(self, here: Instruction, result: str | None, steps: int) -> list[Passage]:
        itself = [Passage(here, None, result)]
        if not steps or here.address == self._start:
            return itself
        ways = []
        for previous, condition in self.predecessors(here):
            if previous.flow is Flow.CALL:
                return itself
            if previous.flow is not Flow.NEXT:
                ways.append(Passage(previous, condition, result))
                continue
            written, copy, _ = previous.effect()
            earlier = copy[1] if copy and (copy[0], copy[2]) == (result, 0) else None
            ways += self._ways_into(previous, earlier if result in written else result, steps - 1)
        undecidable = any(i.flow is Flow.BRANCH and condition is None for i, condition, _ in ways)
        usable = all(i.probeable for i, *_ in ways) and any(i.emulated for i, *_ in ways)
        return ways if usable and not undecidable else itself

    def _falling_into(self, here: Instruction) -> Instruction | None:
        previous = reached = self._before.get(here.address)
        while reached and reached.is_padding and not self._jumps_to[reached.address]:
            reached = self._before.get(reached.address)
        return previous if reached and reached.flow in (Flow.NEXT, Flow.BRANCH, Flow.CALL) else None
