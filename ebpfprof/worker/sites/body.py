"""One function's instructions, its cold parts included, and the stack's depth at each."""

from collections import deque
from collections.abc import Callable, Iterable

from ebpfprof.arch import ABI
from ebpfprof.arch.machine_code import Flow, Instruction, machine_code
from ebpfprof.worker.elf.file import ElfFile

SP, FP = ABI.stack_pointer, ABI.frame_pointer
MAX_BYTES = 1 << 20
_MAX_PARTS = 16
_MAX_SWEPT = 1 << 13

Extent = tuple[int, int]
_Depths = dict[str, int]
"""How far below the return address the stack and frame pointers point, where that is known."""


class Body:
    def __init__(
        self,
        elf: ElfFile,
        extent: Extent,
        cold_parts: Iterable[Extent],
        extent_around: Callable[[int], Extent | None],
    ) -> None:
        self.elf, self._extent_around = elf, extent_around
        self.start = extent[0]
        self.instructions: dict[int, Instruction] = {}
        self.leaving: list[Instruction] = []
        """Returns and tail calls."""
        self.understood = True
        """All of it is code, and every jump leads to the start of an instruction."""
        self.depths: dict[int, int] = {}
        """Bytes from the stack pointer to the return address, before each instruction."""
        self._parts: list[Extent] = []
        self._reached: set[int] = set()
        for part in (extent, *cold_parts):
            self._add(part)
        self._follow(self.start, {SP: 0})
        # Cases of a switch and handlers of exceptions: no direct jump leads there.
        for instruction in list(self.instructions.values()):
            if instruction.address not in self._reached and not instruction.is_padding:
                self._follow(instruction.address, {})

    @property
    def targets(self) -> set[int]:
        jumps = (i for i in self.instructions.values() if i.flow in (Flow.BRANCH, Flow.JUMP))
        return {jump.target for jump in jumps}

    def _add(self, extent: Extent) -> None:
        start, end = extent
        self._parts.append(extent)
        code = self.elf.read(start, min(end - start, MAX_BYTES))
        decoded = machine_code().decode(code, start)
        if len(code) < end - start or any(i.flow is Flow.INVALID for i in decoded):
            self.understood = False
        self.instructions.update((instruction.address, instruction) for instruction in decoded)

    def _holds(self, address: int) -> bool:
        return any(start <= address < end for start, end in self._parts)

    def _follow(self, start: int, at_start: _Depths) -> None:
        work = deque([(start, at_start)])
        while work:
            address, depths = work.popleft()
            previous = None
            while address not in self._reached and (here := self.instructions.get(address)):
                self._reached.add(address)
                if SP in depths:
                    self.depths[address] = depths[SP]
                if here.flow is Flow.NEXT:
                    depths = _after(here, depths)
                elif here.flow is Flow.CALL:
                    # Last, because the call may not return, and then other code follows it.
                    work.append((here.end, depths))
                elif here.flow is Flow.RETURN:
                    self.leaving.append(here)
                elif here.flow in (Flow.BRANCH, Flow.JUMP):
                    if self._leaves(here, previous, depths.get(SP)):
                        self.leaving.append(here)
                    elif here.target:
                        work.appendleft((here.target, depths))
                if here.flow not in (Flow.NEXT, Flow.BRANCH):
                    break
                previous, address = here, here.end

    def _leaves(self, jump: Instruction, previous: Instruction | None, depth: int | None) -> bool:
        if not jump.target:
            return not (depth or jump.is_switch(previous))
        if not self._holds(jump.target):
            if depth == 0:
                return True
            # With a frame in place it can only be a cold part that has lost its symbol.
            part = self._extent_around(jump.target)
            if depth is None and (part is None or part[0] == jump.target):
                return True
            if part and len(self._parts) < _MAX_PARTS:
                self._add(part)
        if (before := self.instructions.get(jump.target - 1)) and before.has_optional_prefix:
            jump.target = before.address
        if jump.target not in self.instructions:
            self.understood = False
        return False


def swept_extent(elf: ElfFile, start: int) -> Extent:
    """For code with neither a symbol nor an FDE: up to the first end that no branch leads past."""
    end = furthest = start
    for here in machine_code().decode(elf.read(start, _MAX_SWEPT), start):
        end = here.end
        if here.flow is Flow.BRANCH and here.target < start + _MAX_SWEPT:
            furthest = max(furthest, here.target)
        if here.flow not in (Flow.NEXT, Flow.BRANCH, Flow.CALL) and end > furthest:
            break
    return start, end


def _after(instruction: Instruction, depths: _Depths) -> _Depths:
    written, copy, _ = instruction.effect
    if SP not in written and FP not in written:
        return depths
    after = {name: depth for name, depth in depths.items() if name not in written}
    if copy and copy[1] in depths:
        after[copy[0]] = depths[copy[1]] - copy[2]
    return after
