"""Finds a binary's calls that map or protect memory, and their constant arguments."""

import re
from collections.abc import Iterator
from typing import Any

import iced_x86 as iced
import numpy as np

from ebpfprof.arch.machine_code import MemoryCall
from ebpfprof.arch.x86_64.disassembly import SYSTEM_CALL
from ebpfprof.common.arrays import I64, U8
from ebpfprof.worker.elf.encoding import integers
from ebpfprof.worker.elf.file import BadBinary, ElfFile
from ebpfprof.worker.symbolize.plt import Plt
from ebpfprof.worker.symbolize.sources import SymbolSources

_Value = int | str | None
"""A constant, or the address of the imported function with that name."""

_NUMBERS: dict[Any, str] = {9: "mmap", 10: "mprotect", 25: "mremap", 28: "madvise", 329: "mprotect"}
_ALIASES = {"mmap64": "mmap", "pkey_mprotect": "mprotect"}
_IMPORTS = {name: name for name in _NUMBERS.values()} | _ALIASES
_R = iced.Register
_OF_A_FUNCTION = (_R.RDI, _R.RSI, _R.RDX, _R.RCX, _R.R8, _R.R9)
_OF_A_SYSTEM_CALL = (_R.RDI, _R.RSI, _R.RDX, _R.R10, _R.R8)
_CALLER_SAVED = (*_OF_A_FUNCTION, _R.RAX, _R.R10, _R.R11)
_READ_ONLY = (iced.Mnemonic.CMP, iced.Mnemonic.TEST, iced.Mnemonic.NOP)
_COPIES = (iced.Mnemonic.MOV, iced.Mnemonic.MOVSXD, iced.Mnemonic.MOVZX)
_IMMEDIATES = range(iced.OpKind.IMMEDIATE8, iced.OpKind.IMMEDIATE32TO64 + 1)

_LOADS_A_NUMBER = re.compile(
    rb"(?:[\xb8-\xbf]|\xc7(?:[\xc0-\xc7]|(?:\x45|\x44\x24).|(?:\x85|\x84\x24).{4}))"
    rb"(?:[\x09\x0a\x19\x1c]\0|\x49\x01)\0\0|\x6a[\x09\x0a\x19\x1c]\x58",
    re.DOTALL,
)
"""One of `_NUMBERS` is moved to a register or a local variable, or pushed and popped."""
_LOADS_FLAGS = re.compile(
    rb"\xb9[\x05\x07\x0e]\0\0\0|\x41\xb8[\x03\x11\x12\x31\x32]"
    rb"|\x6a[\x05\x07\x0e]\x59|\x6a[\x03\x11\x12\x31\x32]\x41\x58"
)
"""Typical flags are loaded for `syscall()`, whose arguments come one register later."""
_JUMP_THROUGH_SLOT = b"\xff\x25"
_BEFORE_A_PLT_JUMP = (0, 1, 4, 5, 6, 10)
"""The bytes that `bnd`, `endbr64` and mold's `mov` take, in their combinations."""
_LARGE = 8 << 20
_REACH = 256
"""How far from a call its arguments are looked for, and from a system call its wrapper's start."""
_MOST_PLACES = 4096


def memory_calls(elf: ElfFile) -> list[MemoryCall]:
    """Finds calls through the C library, through any function like `syscall`, and inline."""
    plt = Plt(elf, SymbolSources([elf]))
    slots = {slot: name for symbol, name in _IMPORTS.items() for slot in plt.slots_for(symbol)}
    size = sum(end - start for _, start, end in elf.code_ranges())
    if not slots and "DT_SONAME" in elf.dynamic and size > _LARGE:
        return []  # Large libraries take long to read, and leave system calls to the C library.
    callees, places = dict(slots), list[int]()
    for start, chunk in elf.code_chunks():
        code = np.frombuffer(chunk + bytes(8), np.uint8)  # An operand can follow any opcode.
        places += _system_calls(start, code)
        for place, slot in _slot_users(start, code, list(slots)) if slots else ():
            places.append(place)
            if elf.read(place, 2) == _JUMP_THROUGH_SLOT:
                callees |= {place - skip: slots[slot] for skip in _BEFORE_A_PLT_JUMP}
    calls = list(_follow(elf, places, callees))
    raw = [call for call in calls if elf.read(call.address, 2) == SYSTEM_CALL]
    wanted = [*callees, *(call.address - back for call in raw for back in range(_REACH))]
    found = (
        direct_calls(*chunk, ignored_bits=1) for chunk in (elf.code_chunks() if wanted else ())
    )
    branches = [branch for each in found for branch in _leading_to(*each, wanted)]
    targets = {target for place, target in branches if not 0 <= place - target < _REACH}
    for call in raw:  # A static C library's wrapper starts at the nearest target but a loop's.
        start = max(targets.intersection(range(call.address - _REACH, call.address)), default=0)
        if start and SYSTEM_CALL not in elf.read(start, call.address - start):
            callees.setdefault(start, call.name)
    calls += _follow(elf, [place for place, target in branches if target in callees], callees)
    return sorted({call.address: call for call in calls}.values())


def _system_calls(start: int, code: U8) -> Iterator[int]:
    """The instruction, and `mov $number, %edi` or `push $number; pop %rdi`."""
    before = np.flatnonzero(code[1:-7] == 0x05)
    for at in before[code[before] == 0x0F].tolist():
        if _LOADS_A_NUMBER.search(code[max(0, at - _REACH) : at].data):
            yield start + at
    moves = np.flatnonzero(code[:-8] == 0xBF)
    moves = moves[np.isin(integers(code, moves + 1, "<i4"), list(_NUMBERS))]
    pushes = np.flatnonzero(code[:-8] == 0x6A)
    pushes = pushes[(code[pushes + 2] == 0x5F) & np.isin(code[pushes + 1], list(_NUMBERS))]
    for at in (*moves.tolist(), *pushes.tolist()):
        if _LOADS_FLAGS.search(code[max(0, at - 64) : at + 64].data):
            yield start + at


def _slot_users(start: int, code: U8, slots: list[int]) -> Iterator[tuple[int, int]]:
    """Calls and jumps through a slot, and loads of it."""
    operands = np.flatnonzero(code[1:-7] & 0xC7 == 0x05)
    operands = operands[(code[operands] == 0xFF) | (code[operands] == 0x8B)]
    places = start + operands
    return _leading_to(places, places + 6 + integers(code, operands + 2, "<i4"), slots)


def direct_calls(start: int, code: bytes, ignored_bits: int = 0) -> tuple[I64, I64]:
    """Ignoring the opcode's lowest bit takes in jumps too."""
    padded = np.frombuffer(code + bytes(4), np.uint8)
    opcodes = np.flatnonzero(padded[:-8] | ignored_bits == 0xE8 | ignored_bits)
    return start + opcodes, start + opcodes + 5 + integers(padded, opcodes + 1, "<i4")


def _leading_to(places: I64, targets: I64, wanted: list[int]) -> Iterator[tuple[int, int]]:
    ordered = np.sort(np.array(wanted, np.uint64).astype(np.int64))
    hit = ordered[ordered.searchsorted(targets) % len(ordered)] == targets
    return zip(places[hit].tolist(), targets[hit].tolist(), strict=True)


def _follow(elf: ElfFile, places: list[int], callees: dict[int, str]) -> Iterator[MemoryCall]:
    """Disassembly that starts inside an instruction falls into step after a few."""
    if len(set(places)) > _MOST_PLACES:
        raise BadBinary("it maps memory in too many places")
    spans: list[list[int]] = []
    for place in sorted(places):
        segment = next(s for s in elf.segments if 0 <= place - s.address < s.size)
        start = max(segment.address, place - _REACH)
        if spans and segment.address < spans[-1][1] >= start:
            spans[-1][1] = place + _REACH
        else:
            spans.append([start, place + _REACH])
    for start, end in spans:
        machine = _Machine(callees)
        for instruction in iced.Decoder(64, elf.read(start, end - start), ip=start):
            if call := machine.step(instruction):
                yield call


class _Machine:
    """Follows constants through registers and local variables, straight past every branch."""

    def __init__(self, callees: dict[int, str]) -> None:
        self._callees = callees
        self._known: dict[object, _Value] = {}
        self._pushed: _Value = None

    def step(self, instruction: iced.Instruction) -> MemoryCall | None:
        name, known = instruction.mnemonic, self._known
        if name == iced.Mnemonic.SYSCALL:
            return self._call(instruction, _NUMBERS.get(known.pop(_R.RAX, None)), _OF_A_SYSTEM_CALL)
        if name in (iced.Mnemonic.CALL, iced.Mnemonic.JMP):
            return self._branch(instruction)
        if name == iced.Mnemonic.PUSH:
            self._pushed = self._value(instruction, 0)
        elif instruction.op_count and name not in _READ_ONLY:
            known[self._place(instruction, 0)] = self._result(instruction)
            known.pop(None, None)
        return None

    def _branch(self, instruction: iced.Instruction) -> MemoryCall | None:
        target = instruction.near_branch_target
        callee = self._callees.get(target) if target else self._value(instruction, 0)
        call = self._call(instruction, callee, _OF_A_FUNCTION[:5])
        if instruction.mnemonic == iced.Mnemonic.CALL:
            # Without a constant for the protection or flags, too many functions look like it.
            if not call and (self._known.get(_R.RCX) or self._known.get(_R.R8)):
                numbered = _NUMBERS.get(self._known.get(_R.RDI))
                call = self._call(instruction, numbered, _OF_A_FUNCTION[1:])
            for register in _CALLER_SAVED:
                self._known.pop(register, None)
        return call

    def _call(
        self, instruction: iced.Instruction, name: _Value, registers: tuple[int, ...]
    ) -> MemoryCall | None:
        if not isinstance(name, str):
            return None
        values = map(self._known.get, registers)
        arguments = tuple(value if isinstance(value, int) else None for value in values)
        return MemoryCall(instruction.ip, name, arguments)

    def _result(self, instruction: iced.Instruction) -> _Value:
        name = instruction.mnemonic
        if name == iced.Mnemonic.POP:
            pushed, self._pushed = self._pushed, None
            return pushed
        if instruction.op_count != 2:
            return None
        first, second = self._value(instruction, 0), self._value(instruction, 1)
        if name in _COPIES:
            return second
        if name == iced.Mnemonic.OR and isinstance(second, int):
            return second | (first if isinstance(first, int) else 0)
        same = self._place(instruction, 0) == self._place(instruction, 1)
        return 0 if name == iced.Mnemonic.XOR and same else None

    def _value(self, instruction: iced.Instruction, operand: int) -> _Value:
        kind = instruction.op_kind(operand)
        if kind in _IMMEDIATES:
            return instruction.immediate(operand) & 0xFFFFFFFF
        if kind == iced.OpKind.MEMORY and instruction.is_ip_rel_memory_operand:
            return self._callees.get(instruction.ip_rel_memory_address)
        return self._known.get(self._place(instruction, operand))

    def _place(self, instruction: iced.Instruction, operand: int) -> object:
        kind = instruction.op_kind(operand)
        if kind == iced.OpKind.REGISTER:
            return iced.RegisterExt.full_register(instruction.op_register(operand))
        if kind == iced.OpKind.MEMORY and instruction.memory_base in (_R.RSP, _R.RBP):
            return instruction.memory_base, instruction.memory_displacement
        return None
