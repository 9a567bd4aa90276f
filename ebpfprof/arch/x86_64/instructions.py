"""x86-64 instructions as a probe sees them. The kernel's side is arch/x86/kernel/uprobes.c."""

import re
from functools import cached_property

import iced_x86 as iced

from ebpfprof.arch.machine_code import Effect, Flow, Instruction
from ebpfprof.arch.x86_64 import disassembly
from ebpfprof.arch.x86_64.disassembly import NO_REGISTER, REGISTERS, WORD, WRITES, Action, signed

SP, FP = "rsp", "rbp"

# A push of a register, a relative jump, call or branch, or the one-byte nop.
_EMULATED = re.compile(rb"\x41?[\x50-\x57]|\x90|\xf2?(?:[\x70-\x7f\xe8\xe9\xeb]|\x0f[\x80-\x8f])")
# The kernel refuses segment and lock prefixes, and a 16-bit prefix on a nop or a branch.
_REFUSED = re.compile(
    rb"[\x64-\x67\xf2\xf3]*[\x26\x2e\x36\x3e\xf0]|\x66+[\x40-\x4f]?[\x90\xe8\xe9\xeb]"
)
CHECKS_SYSCALL_RESULT = re.compile(rb".{0,8}\x48\x81\xff\x00\xf0\xff\xff", re.DOTALL)
"""How musl's __syscall_ret starts, which has no symbol: `cmp $-4096, %rdi`."""

_ADDS_REGISTERS = (iced.Code.ADD_RM64_R64, iced.Code.ADD_R64_RM64)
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


class _Instruction(Instruction):
    def __init__(self, decoded: iced.Instruction, encoded: bytes) -> None:
        self._decoded, self._bytes = decoded, encoded
        name, self.address, self.end = decoded.mnemonic, decoded.ip, decoded.next_ip
        self.flow = _FLOWS.get(decoded.flow_control, Flow.TRAP)
        if decoded.is_invalid or name == iced.Mnemonic.HLT:
            self.flow = Flow.INVALID if decoded.is_invalid else Flow.TRAP
        self.target = decoded.near_branch_target
        self.slot = decoded.ip_rel_memory_address if decoded.is_ip_rel_memory_operand else 0
        code = decoded.condition_code - iced.ConditionCode.O  # The low bits of the opcode.
        self.condition = code if decoded.is_jcc_short_or_near else None
        self.is_nop = name == iced.Mnemonic.NOP
        self.is_padding = self.is_nop or name in (iced.Mnemonic.ENDBR64, iced.Mnemonic.INT3)
        # Code from glibc skips a lock prefix while the process has one thread.
        self.has_optional_prefix = encoded[0] == 0xF0
        self.switches_stack = (
            decoded.op0_register == iced.Register.RSP
            and decoded.op1_kind == iced.OpKind.MEMORY
            and name == iced.Mnemonic.MOV
            and decoded.memory_base != iced.Register.RBP
        )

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

    def is_switch(self, previous: Instruction | None) -> bool:
        """It has a `notrack` prefix, reads a table of its own, or follows the addition of an
        entry from a table of relative addresses."""
        decoded = self._decoded
        adds = isinstance(previous, _Instruction) and previous._decoded.code in _ADDS_REGISTERS
        indexed = bool(decoded.memory_index and not decoded.memory_base)
        return self._bytes[0] == 0x3E or indexed or (adds and not self.slot)

    @cached_property
    def effect(self) -> Effect:
        decoded = self._decoded
        action, register, base, amount, mask, _ = next(disassembly.steps(self._bytes, 0, 0))
        written = frozenset(name for number, name in enumerate(REGISTERS) if mask >> number & 1)
        memory = iced.InstructionInfoFactory().info(decoded).used_memory()
        stores = any(each.access in WRITES and each.base != iced.Register.RSP for each in memory)
        copy = None
        if action is Action.LEAVE:
            copy = SP, FP, WORD
        elif action in (Action.PUSH, Action.POP) and decoded.op0_register != iced.Register.RSP:
            copy = SP, SP, decoded.stack_pointer_increment
        elif action is Action.ADD and base != NO_REGISTER:
            copy = REGISTERS[register], REGISTERS[base], amount
        elif (constant := self._constant()) is not None:
            copy = min(written), "", constant
        return Effect(written, copy, stores)

    def _constant(self) -> int | None:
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


def decode(code: bytes, address: int) -> list[Instruction]:
    return [
        _Instruction(each, code[each.ip - address : each.next_ip - address])
        for each in iced.Decoder(64, code, ip=address)
    ]
