"""x86-64 instructions, reduced to what they do to a stack frame."""

import re
from collections.abc import Iterator
from enum import IntEnum

import iced_x86 as iced

WORD = 8
CALL_ALIGNMENT = 16
"""The alignment of the stack at a call, and so of every CFA."""
CODE_ALIGNMENT = 16

# DWARF register numbers, from the System V ABI.
AX, DX, CX, BASE, SI, DI, FP, SP = range(8)
REGISTERS: tuple[str, ...] = ("rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "rsp")
REGISTERS += tuple(f"r{n}" for n in range(8, 16))
NO_REGISTER = -1
_NUMBERS = {getattr(iced.Register, name.upper()): n for n, name in enumerate(REGISTERS)}
CALLER_SAVED = sum(1 << register for register in (AX, DX, CX, SI, DI, 8, 9, 10, 11))

SIGRETURN_MOVES = (b"\x48\xc7\xc0", b"\xb8")
SIGRETURN_TAIL = b"\x0f\x00\x00\x00\x0f\x05"
"""`mov` to rax or eax, then the number of rt_sigreturn and `syscall`."""

CLONE_CHILD = re.compile(rb"\x0f\x05\x48?\x85\xc0\x75.(?=\x48?\x31\xed)", re.DOTALL)
"""`syscall; test; jnz`, before the `xor %ebp, %ebp` that marks a new thread's outermost frame."""

_LONG_NOP = rb"\x0f\x1f(?:\x00|\x40\x00|\x44\x00{2}|\x80\x00{4}|\x84\x00{5})"
NOP = rb"(?:\x66{0,6}\x2e?(?:\x90|" + _LONG_NOP + rb")|\xcc)"
PADDING = re.compile(rb"(?:" + NOP + rb"|\x00\x00+)*+")
PADDING_END = re.compile(rb"(?:" + NOP + rb"|\xc3)\Z")
PADDING_FIRST_BYTES = b"\x00\x0f\x2e\x66\x90\xcc"
SYSTEM_CALL = b"\x0f\x05"

WRITES = (
    *(iced.OpAccess.WRITE, iced.OpAccess.COND_WRITE),
    *(iced.OpAccess.READ_WRITE, iced.OpAccess.READ_COND_WRITE),
)
_IMMEDIATES = (iced.OpKind.IMMEDIATE8TO64, iced.OpKind.IMMEDIATE32TO64)


class Action(IntEnum):
    """What an instruction does. The order matters: a straight line ends at those after BRANCH."""

    OTHER = 0
    ADD = 1
    """register = base + amount"""
    LOAD = 2
    """register = memory[base + amount]"""
    STORE = 3
    """memory[base + amount] = register"""
    PUSH = 4
    POP = 5
    LEAVE = 6
    BRANCH = 7
    JUMP = 8
    CALL = 9
    """As for branches and jumps, amount is the target, or 0 if that is computed."""
    RETURN = 10
    TRAP = 11
    INVALID = 12


Step = tuple[Action, int, int, int, int, int]
"""Action, register, base, amount, a mask of the registers written, and the instruction's size."""


_forms: dict[tuple[int, int, int], tuple[Action, int, int, int, int]] = {}


def steps(code: bytes, start: int, address: int) -> Iterator[Step]:
    """From `address` to the end of `code`, which is at `start`."""
    decoder = iced.Decoder(64, code)
    decoder.position, decoder.ip = address - start, address
    forms, numbers = _forms, _NUMBERS
    branch, store = Action.BRANCH, Action.STORE
    for instruction in decoder:
        key = (instruction.code, instruction.op0_register, instruction.op1_register)
        form = forms.get(key)
        if form is None:
            form = forms[key] = _form(instruction)
        action, register, base, sign, written = form
        amount = 0
        if action >= branch:
            amount = instruction.near_branch_target
        elif sign:
            amount = sign * signed(instruction.immediate(1))
        elif action and base == NO_REGISTER and action <= store and not instruction.memory_index:
            base = numbers.get(instruction.memory_base, NO_REGISTER)
            amount = signed(instruction.memory_displacement)
        yield action, register, base, amount, written, instruction.len


def _form(instruction: iced.Instruction) -> tuple[Action, int, int, int, int]:
    """What follows from the opcode and first two registers. `sign` is the immediate's."""
    number = _NUMBERS.get
    mnemonic, flow, access = iced.Mnemonic, iced.FlowControl, iced.OpAccess
    info = iced.InstructionInfoFactory().info(instruction)
    written = 1 << CX if instruction.is_string_instruction else 0
    for used in info.used_registers():
        whole = number(iced.RegisterExt.full_register(used.register))
        if whole is not None and used.access in WRITES:
            written |= 1 << whole
    first = number(instruction.op0_register, NO_REGISTER)
    second = number(instruction.op1_register, NO_REGISTER)
    name, increment = instruction.mnemonic, instruction.stack_pointer_increment
    action, register, base, sign = Action.OTHER, first, NO_REGISTER, 0

    if name == mnemonic.SYSCALL:
        written |= 1 << AX
    elif name in (mnemonic.HLT, mnemonic.UD2, mnemonic.UD1, mnemonic.INT3):
        action = Action.TRAP
    elif instruction.is_invalid or instruction.is_privileged:
        action = Action.INVALID
    elif name == mnemonic.CALL:
        action, written = Action.CALL, CALLER_SAVED
    elif name == mnemonic.JMP:
        action = Action.JUMP
    elif name == mnemonic.RET and increment == WORD and instruction.op_count == 0:
        action, written = Action.RETURN, 0
    elif instruction.flow_control == flow.CONDITIONAL_BRANCH:
        action = Action.BRANCH
    elif instruction.flow_control != flow.NEXT:
        action = Action.INVALID
    elif instruction.code == iced.Code.LEAVEQ:
        action = Action.LEAVE
    elif abs(increment) == WORD and name != mnemonic.ENTER:
        action = Action.PUSH if increment < 0 else Action.POP
    elif instruction.op0_kind == iced.OpKind.MEMORY and info.op0_access == access.WRITE:
        # Not READ_WRITE: `lock or $0, (%rsp)` is a fence, and leaves the return address be.
        action, register = Action.STORE, second if name == mnemonic.MOV else NO_REGISTER
    elif first != NO_REGISTER:
        from_memory = instruction.op1_kind == iced.OpKind.MEMORY
        if name == mnemonic.LEA or (name == mnemonic.MOV and second != NO_REGISTER):
            action, base = Action.ADD, second
        elif name == mnemonic.MOV and from_memory:
            action = Action.LOAD
        elif name in (mnemonic.ADD, mnemonic.SUB) and instruction.op1_kind in _IMMEDIATES:
            action, base, sign = Action.ADD, first, 1 if name == mnemonic.ADD else -1
    return action, register, base, sign, written


def signed(value: int) -> int:
    """The disassembler gives displacements and immediates as unsigned 64-bit numbers."""
    return value - (1 << 64) if value >> 63 else value
