"""Follows a size into a call, and the block that comes out of it, along a function's paths."""

import re
from collections.abc import Iterator, Sequence

import iced_x86 as iced

from ebpfprof.arch.machine_code import BlockFlow, CalleeOf, Fate, Instruction, SizeSource
from ebpfprof.arch.x86_64.instructions import decode
from ebpfprof.arch.x86_64.values import (
    ANYWHERE,
    ARGUMENTS,
    BLOCK,
    CONSTANT,
    ENTRY,
    GIVEN,
    RESULT,
    State,
    Value,
)
from ebpfprof.worker.elf.file import ElfFile

_MOST_STEPS = 200
_CHUNK = 256
_LONGEST_INSTRUCTION = 15
_CALL = re.compile(
    rb"(?s)(?:(?:\xe8|\xff\x15|\xff[\x90-\x97])....|\xff(?:[\x50-\x57].|[\x10-\x17\xd0-\xd7]))\Z"
)
_FILLS = re.compile(r"_*(mem(set|p?cpy|move)|st[rp]n?cpy|v?sn?printf)(_chk)?")
_MEASURES = re.compile(r"\w*(usable_size|sallocx)")
_NEVER_RETURNS = re.compile(r"abort|_?exit|errx?|__(stack_chk|assert)_fail|__cxa_throw")
_Flow = iced.FlowControl
_CALLS = (_Flow.CALL, _Flow.INDIRECT_CALL)
_JUMPS = (_Flow.UNCONDITIONAL_BRANCH, _Flow.INDIRECT_BRANCH)


class _Paths:
    """Visits an instruction once for each state in which it is reached, up to a limit."""

    def __init__(self, elf: ElfFile, function: range) -> None:
        self._elf, self._function = elf, function
        self._decoder, self._chunk = iced.Decoder(64, b""), range(0)
        self._work: list[tuple[int, State]] = []
        self._gave_up = False

    def _walk(self, address: int, state: State) -> Iterator[tuple[iced.Instruction, State]]:
        """The caller changes the state, and adds to `_work` where the path goes on."""
        self._work, seen = [(address, state)], set()
        while self._work and not self._gave_up:
            address, state = self._work.pop()
            # A path leaves its function for a cold part, or after a call that does not return.
            inside = address in self._function or state.returns_to
            if inside and (key := (address, state.key())) not in seen:
                seen.add(key)
                self._gave_up = len(seen) > _MOST_STEPS
                yield self._at(address), state

    def _at(self, address: int) -> iced.Instruction:
        if address not in self._chunk:
            code = self._elf.read(address, _CHUNK).ljust(_CHUNK, b"\xcc")
            self._decoder = iced.Decoder(64, code)
            self._chunk = range(address, address + _CHUNK - _LONGEST_INSTRUCTION)
        self._decoder.position, self._decoder.ip = address - self._chunk.start, address
        return self._decoder.decode()


class _ResultPaths(_Paths):
    def __init__(self, elf: ElfFile, function: range, callee_of: CalleeOf) -> None:
        super().__init__(elf, function)
        self._callee_of = callee_of
        self._flow = BlockFlow(set(), set(), set())

    def follow(self, call: Instruction, in_slot: bool) -> BlockFlow:
        first = State({} if in_slot else {RESULT: Value(BLOCK)})
        first.slots_hold_block = in_slot
        for here, state in self._walk(call.end, first):
            flow, target = here.flow_control, here.near_branch_target
            if flow == _Flow.RETURN or here.ip == call.address or not state.has_block:
                self._return(state, returns=flow == _Flow.RETURN)
            elif flow == _Flow.NEXT:
                if state.step(here):
                    self._note_use(here, state)
                self._work.append((here.next_ip, state))
            elif flow == _Flow.CONDITIONAL_BRANCH:
                self._branch(here, state)
            elif flow in _JUMPS and target in self._function:
                self._work.append((target, state))
            elif flow in (*_CALLS, *_JUMPS):
                self._call(here, state, is_last=flow in _JUMPS)
        if self._gave_up:
            self._flow.fates.add(Fate.UNCLEAR)
        return self._flow

    def _branch(self, here: iced.Instruction, state: State) -> None:
        """The way that a failed allocation takes is not followed."""
        taken, passed = here.near_branch_target, here.next_ip
        condition = here.condition_code if state.tests_block else None
        if condition in (iced.ConditionCode.E, iced.ConditionCode.NE):
            self._flow.checks.add(state.returns_to - 1 if state.returns_to > 0 else here.ip)
            self._work.append((passed if condition == iced.ConditionCode.E else taken, state))
        else:
            self._work += [(taken, state.copy()), (passed, state)]

    def _call(self, here: iced.Instruction, state: State, is_last: bool) -> None:
        first, second, *_ = arguments = [state.get(register) for register in ARGUMENTS]
        result = Value()
        if any(each.kind == BLOCK for each in arguments):
            address, name = self._callee_of(decode(self._elf.read(here.ip, here.len), here.ip)[0])
            if _NEVER_RETURNS.fullmatch(name):
                return
            if _FILLS.fullmatch(name) and first.kind == BLOCK:
                result = first
                if "memset" not in name or second != Value(CONSTANT):
                    state.write_to_block(ANYWHERE)
                    self._note_use(here, state)
            elif address and not name and not state.returns_to:
                self._note_use(here, state)
                state.returns_to = -1 if is_last else here.next_ip
                self._work.append((address, state))
                return
            elif address and is_last and not name:
                self._work.append((address, state))
                return
            elif not _MEASURES.fullmatch(name):
                state.escaped = True
                self._note_use(here, state)
        elif is_last and state.returns_to and here.near_branch_target:
            self._work.append((here.near_branch_target, state))
            return
        state.forget_scratch()
        state.values[RESULT] = result
        if is_last:
            self._return(state, returns=True)
        else:
            self._work.append((here.next_ip, state))

    def _return(self, state: State, returns: bool) -> None:
        if returns and state.returns_to > 0:
            self._work.append((state.returns_to, state))
            state.returns_to = 0
            return
        result = state.get(RESULT)
        # What is put in a local variable and never read again is not returned, though it lingers.
        returned = returns and result.kind == BLOCK and not state.spilled
        has_header = returned and state.written is not None and state.written < result.number
        if not has_header and (state.written is not None or state.stored):
            self._flow.fates.add(Fate.KEPT)
        elif state.escaped and not has_header:
            self._flow.fates.add(Fate.UNCLEAR)
        elif returned:
            self._flow.fates.add(Fate.RETURNED)

    def _note_use(self, here: iced.Instruction, state: State) -> None:
        if not state.returns_to:
            self._flow.uses.add(here.ip)


class _SizePaths(_Paths):
    def sources(self, call: Instruction, sizes: Sequence[int]) -> Iterator[SizeSource]:
        first = State(dict.fromkeys(ARGUMENTS, Value(ENTRY)))
        for here, state in self._walk(self._function.start, first):
            flow = here.flow_control
            if here.next_ip == call.end:
                yield _size_source([state.values.get(register) for register in ARGUMENTS], sizes)
                continue
            if flow == _Flow.NEXT:
                state.step(here)
            elif flow in _CALLS:
                state.forget_scratch()
            elif here.near_branch_target:
                self._work.append((here.near_branch_target, state.copy()))
            if flow in (_Flow.NEXT, _Flow.CONDITIONAL_BRANCH, *_CALLS):
                self._work.append((here.next_ip, state))


def _size_source(arguments: list[Value | None], sizes: Sequence[int]) -> SizeSource:
    if sizes:
        values = [arguments[n] or Value() for n in sizes]
    else:
        # An unknown callee takes the registers up to the last that was set for it.
        last = max((n for n, v in enumerate(arguments) if v and v.kind != ENTRY), default=0)
        values = [value or Value() for value in arguments[: last + 1]]
        if constants := [value for value in values if value.kind == CONSTANT and value.number > 1]:
            values = constants
    if any(value.kind in (ENTRY, GIVEN) for value in values):
        return SizeSource.GIVEN
    return SizeSource.CONSTANT if all(v.kind == CONSTANT for v in values) else SizeSource.OTHER


def call_before(elf: ElfFile, address: int) -> Instruction | None:
    if not (found := _CALL.search(elf.read(address - 6, 6))):
        return None
    call = decode(found[0], address - len(found[0]))[0]
    return call if call.end == address else None


def transfers(elf: ElfFile, function: range) -> Iterator[Instruction]:
    code = elf.read(function.start, len(function))
    for each in iced.Decoder(64, code, ip=function.start):
        if each.flow_control in (*_CALLS, *_JUMPS) and each.near_branch_target not in function:
            yield decode(code[each.ip - function.start :][: each.len], each.ip)[0]


def follow_result(
    elf: ElfFile, function: range, call: Instruction, callee_of: CalleeOf, in_slot: bool
) -> BlockFlow:
    return _ResultPaths(elf, function, callee_of).follow(call, in_slot)


def size_sources(
    elf: ElfFile, function: range, call: Instruction, sizes: Sequence[int]
) -> Iterator[SizeSource]:
    return _SizePaths(elf, function).sources(call, sizes)
