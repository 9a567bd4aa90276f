"""x86-64 instructions as a probe sees them. The kernel's side is arch/x86/kernel/uprobes.c."""

import enum
import re
from typing import NamedTuple

import iced_x86 as iced

from ebpfprof.arch.x86_64.disassembly import WORD, signed

ARGUMENT_REGISTERS = ("rdi", "rsi", "rdx", "rcx", "r8", "r9")
SP, FP, PC = "rsp", "rbp", "rip"

# A push of a register, a relative jump, call or branch, or the one-byte nop.
_EMULATED = re.compile(rb"\x41?[\x50-\x57]|\x90|\xf2?(?:[\x70-\x7f\xe8\xe9\xeb]|\x0f[\x80-\x8f])")
# The kernel refuses segment and lock prefixes, and a 16-bit prefix on a nop or a branch.
_REFUSED = re.compile(
    rb"[\x64-\x67\xf2\xf3]*[\x26\x2e\x36\x3e\xf0]|\x66+[\x40-\x4f]?[\x90\xe8\xe9\xeb]"
)
CHECKS_SYSCALL_RESULT = re.compile(rb".{0,8}\x48\x81\xff\x00\xf0\xff\xff", re.DOTALL)
"""How musl's __syscall_ret starts, which has no symbol: `cmp $-4096, %rdi`."""
_LEGACY_NAMES = {
    "rax": "eax ax al",
    "rbx": "ebx bx bl",
    "rcx": "ecx cx cl",
    "rdx": "edx dx dl",
    "rsi": "esi si sil",
    "rdi": "edi di dil",
    "rbp": "ebp bp bpl",
    "rsp": "esp sp spl",
    "rip": "",
}
WHOLE_REGISTERS = {
    **{part: whole for whole, parts in _LEGACY_NAMES.items() for part in (whole, *parts.split())},
    **{f"r{number}{part}": f"r{number}" for number in range(8, 16) for part in ("", "d", "w", "b")},
}
"""By an assembler's name for its low part."""
_NAMES = {getattr(iced.Register, name.upper()): name for name in WHOLE_REGISTERS.values()}
_WRITES = (
    *(iced.OpAccess.WRITE, iced.OpAccess.COND_WRITE),
    *(iced.OpAccess.READ_WRITE, iced.OpAccess.READ_COND_WRITE),
)
_IMMEDIATES = (iced.OpKind.IMMEDIATE8TO64, iced.OpKind.IMMEDIATE32TO64)


class Flow(enum.Enum):
    NEXT = enum.auto()
    BRANCH = enum.auto()
    JUMP = enum.auto()
    CALL = enum.auto()
    RETURN = enum.auto()
    TRAP = enum.auto()
    INVALID = enum.auto()


_FLOWS = {
    iced.FlowControl.NEXT: Flow.NEXT,
    iced.FlowControl.CONDITIONAL_BRANCH: Flow.BRANCH,
    iced.FlowControl.UNCONDITIONAL_BRANCH: Flow.JUMP,
    iced.FlowControl.INDIRECT_BRANCH: Flow.JUMP,
    iced.FlowControl.CALL: Flow.CALL,
    iced.FlowControl.INDIRECT_CALL: Flow.CALL,
    iced.FlowControl.RETURN: Flow.RETURN,
    iced.FlowControl.XBEGIN_XABORT_XEND: Flow.NEXT,
}


class Effect(NamedTuple):
    written: frozenset[str]
    copy: tuple[str, str, int] | None
    """(to, source, addend), if that is all that it does to `to`."""
    stores: bool
    """To memory that another thread may see."""


class Instruction:
    __slots__ = ("_bytes", "_decoded", "address", "end", "flow", "target")

    def __init__(self, decoded: iced.Instruction, encoded: bytes) -> None:
        self._decoded, self._bytes = decoded, encoded
        self.address: int = decoded.ip
        self.end: int = decoded.next_ip
        self.flow = _FLOWS.get(decoded.flow_control, Flow.TRAP)
        if decoded.is_invalid:
            self.flow = Flow.INVALID
        elif decoded.mnemonic == iced.Mnemonic.HLT:
            self.flow = Flow.TRAP
        self.target: int = decoded.near_branch_target
        """0 unless it is a relative jump, branch or call."""

    @property
    def emulated(self) -> bool:
        return bool(_EMULATED.match(self._bytes))

    @property
    def probeable(self) -> bool:
        """Some kernels take the opcode of a vector instruction for a branch's, and skip it."""
        return (
            self.flow not in (Flow.TRAP, Flow.INVALID)
            and self._decoded.encoding == iced.EncodingKind.LEGACY
            and not self._decoded.is_privileged
            and not _REFUSED.match(self._bytes)
        )

    @property
    def condition(self) -> int | None:
        """The low bits of a branch's opcode."""
        code = self._decoded.condition_code
        return code - iced.ConditionCode.O if self._decoded.is_jcc_short_or_near else None

    @property
    def indexes_table(self) -> bool:
        """A jump that the compiler has marked as a switch's, or that reads a table of its own."""
        decoded = self._decoded
        return self._bytes[0] == 0x3E or bool(decoded.memory_index and not decoded.memory_base)

    @property
    def slot(self) -> int:
        """The address of its operand in memory, if that is relative to the pc; else 0."""
        decoded = self._decoded
        return decoded.ip_rel_memory_address if decoded.is_ip_rel_memory_operand else 0

    @property
    def adds_registers(self) -> bool:
        """As before a jump through a table of relative addresses."""
        return self._decoded.code in (iced.Code.ADD_RM64_R64, iced.Code.ADD_R64_RM64)

    @property
    def is_locked(self) -> bool:
        return self._bytes[0] == 0xF0

    @property
    def is_nop(self) -> bool:
        return self._decoded.mnemonic == iced.Mnemonic.NOP

    @property
    def is_padding(self) -> bool:
        mnemonic = iced.Mnemonic
        return self._decoded.mnemonic in (mnemonic.NOP, mnemonic.ENDBR64, mnemonic.INT3)

    @property
    def constant(self) -> int | None:
        """What it sets all of a register to, whatever that held."""
        decoded, mnemonic = self._decoded, iced.Mnemonic
        bits = 8 * iced.RegisterExt.size(decoded.op0_register)
        if not iced.RegisterExt.is_gpr(decoded.op0_register) or bits < 32:
            return None
        if decoded.mnemonic == mnemonic.XOR and decoded.op0_register == decoded.op1_register:
            return 0
        if decoded.mnemonic not in (mnemonic.MOV, mnemonic.OR):
            return None
        if decoded.op1_kind in (iced.OpKind.REGISTER, iced.OpKind.MEMORY):
            return None
        value = signed(decoded.immediate(1) % 2**bits)
        return value if decoded.mnemonic == mnemonic.MOV or value == -1 else None

    def effect(self) -> Effect:
        decoded, mnemonic = self._decoded, iced.Mnemonic
        info = iced.InstructionInfoFactory().info(decoded)
        used = (use.register for use in info.used_registers() if use.access in _WRITES)
        written = frozenset(_NAMES.get(iced.RegisterExt.full_register(r), "") for r in used)
        stores = any(m.access in _WRITES and _NAMES.get(m.base) != SP for m in info.used_memory())
        first, second = _NAMES.get(decoded.op0_register), _NAMES.get(decoded.op1_register)
        name, copy = decoded.mnemonic, None
        if name == mnemonic.LEAVE:
            copy = SP, FP, WORD
        elif name in (mnemonic.PUSH, mnemonic.PUSHFQ, mnemonic.POP, mnemonic.POPFQ):
            copy = None if first == SP else (SP, SP, decoded.stack_pointer_increment)
        elif first and second and name == mnemonic.MOV:
            copy = first, second, 0
        elif first and name == mnemonic.LEA and not decoded.memory_index:
            base = _NAMES.get(decoded.memory_base, PC)
            copy = None if base == PC else (first, base, signed(decoded.memory_displacement))
        elif first and name in (mnemonic.ADD, mnemonic.SUB) and decoded.op1_kind in _IMMEDIATES:
            amount = signed(decoded.immediate(1))
            copy = first, first, amount if name == mnemonic.ADD else -amount
        return Effect(written, copy, stores)

    @property
    def loads_sp(self) -> bool:
        decoded = self._decoded
        return bool(
            decoded.op0_register == iced.Register.RSP
            and decoded.op1_kind == iced.OpKind.MEMORY
            and decoded.mnemonic == iced.Mnemonic.MOV
            and decoded.memory_base != iced.Register.RBP
        )


def decode(code: bytes, address: int) -> list[Instruction]:
    return [
        Instruction(each, code[each.ip - address : each.next_ip - address])
        for each in iced.Decoder(64, code, ip=address)
    ]
