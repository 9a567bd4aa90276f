"""What registers and stack slots hold, as far as that tells a wrapper of an allocator."""

from typing import NamedTuple

import iced_x86 as iced

from ebpfprof.arch.x86_64.disassembly import WORD, WRITES, signed

_R, _M, _Kind = iced.Register, iced.Mnemonic, iced.OpKind
ARGUMENTS = (_R.RDI, _R.RSI, _R.RDX, _R.RCX, _R.R8, _R.R9)
RESULT = _R.RAX
ANYWHERE = 1 << 40
"""The offset of a write to a place in the block that is not known."""
_SCRATCH = (RESULT, *ARGUMENTS, _R.R10, _R.R11)
_COPIES = (_M.MOV, _M.MOVZX, _M.MOVSX, _M.MOVSXD)
_READS = (iced.OpAccess.READ, iced.OpAccess.COND_READ, *WRITES[1:])
_ALIGNED = 1 << 20
"""Stands for the offset of a pointer that has been moved by an unknown amount."""
_INFO = iced.InstructionInfoFactory()

OTHER, CONSTANT, ENTRY, GIVEN, BLOCK = range(5)
"""ENTRY is an argument that is still in its register; GIVEN is whatever is made from one."""


class Value(NamedTuple):
    kind: int = OTHER
    number: int = 0
    """A constant, or an offset in the block."""


Place = int | tuple[int, int]
"""A register, or a slot: a frame and an offset in it."""


class State:
    """Along one path."""

    def __init__(self, values: dict[Place, Value]) -> None:
        self.values = values
        self.depth = 0
        """How far the stack pointer has moved."""
        self.returns_to = 0
        """Set while the path is in a callee."""
        self.tests_block = False
        """The flags say whether the block equals a constant, which stands for a failure."""
        self.written: int | None = None
        """The highest offset in the block that was written."""
        self.stored = self.escaped = self.spilled = False
        self.slots_hold_block = False
        """The block was returned through a pointer to some slot."""

    def copy(self) -> "State":
        other = State({})
        vars(other).update(vars(self), values=dict(self.values))
        return other

    def key(self) -> tuple[object, ...]:
        values, *rest = vars(self).values()
        return frozenset(values.items()), *rest

    def get(self, place: Place) -> Value:
        return self.values.get(place, Value())

    @property
    def has_block(self) -> bool:
        return self.slots_hold_block or any(kind == BLOCK for kind, _ in self.values.values())

    def write_to_block(self, offset: int) -> None:
        self.written = offset if self.written is None else max(self.written, offset)

    def forget_scratch(self) -> None:
        for register in _SCRATCH:
            self.values.pop(register, None)

    def step(self, instruction: iced.Instruction) -> bool:
        """Applies one that is no jump or call. True if it fills the block or stores its address."""
        name = instruction.mnemonic
        if name in (_M.NOP, _M.ENDBR64, _M.LEAVE):
            return False
        if name == _M.PUSH:
            self.depth -= WORD
            self.values[0, self.depth] = self._operand(instruction, 0)
            return False
        if name == _M.POP:
            self.values[_whole(instruction.op0_register)] = self.values.pop(
                (0, self.depth), Value()
            )
            self.depth += WORD
            return False
        if instruction.op0_register == _R.RSP:
            if name in (_M.ADD, _M.SUB):
                self.depth += self._operand(instruction, 1).number * (1 if name == _M.ADD else -1)
            return False
        if instruction.rflags_modified:
            compared = name in (_M.TEST, _M.CMP) and instruction.op_count == 2
            self.tests_block = compared and self._operand(instruction, 0).kind == BLOCK
        info = _INFO.info(instruction)
        value = self._computed(instruction, info)
        written = next((each for each in info.used_memory() if each.access in WRITES), None)
        used = written is not None and self._store(instruction, written, value)
        for register in info.used_registers():
            if register.access in WRITES:
                self.values[_whole(register.register)] = value
        return used

    def _computed(self, instruction: iced.Instruction, info: iced.InstructionInfo) -> Value:
        name = instruction.mnemonic
        if name in _COPIES:
            return self._operand(instruction, 1)
        if name == _M.XOR and instruction.op0_register == instruction.op1_register != _R.NONE:
            return Value(CONSTANT)
        if name == _M.LEA:
            base, index = map(self._register, (instruction.memory_base, instruction.memory_index))
            if base.kind == BLOCK and not instruction.memory_index:
                return Value(BLOCK, base.number + signed(instruction.memory_displacement))
            return _mixed([base, index])
        if instruction.is_string_instruction:
            return Value()
        operands = [
            self._operand(instruction, n)
            for n in range(instruction.op_count)
            if info.op_access(n) in _READS
        ]
        kinds = [each.kind for each in operands]
        if name in (_M.ADD, _M.SUB) and kinds == [BLOCK, CONSTANT]:
            return Value(BLOCK, operands[0].number + operands[1].number * (-1) ** (name == _M.SUB))
        if instruction.condition_code and BLOCK in kinds:
            return operands[kinds.index(BLOCK)]
        return _mixed([*operands, self._register(RESULT)] if name == _M.MUL else operands)

    def _store(self, instruction: iced.Instruction, memory: iced.UsedMemory, value: Value) -> bool:
        if slot := self._slot(instruction):
            self.values[slot] = value
            self.spilled |= value.kind == BLOCK and _whole(instruction.op1_register) == RESULT
            return False
        base, index = self._register(memory.base), self._register(memory.index)
        if instruction.is_string_instruction:
            zeroes = instruction.op1_kind == _Kind.REGISTER and self.get(RESULT) == Value(CONSTANT)
            if base.kind == BLOCK and not zeroes:
                self.write_to_block(ANYWHERE)
            return base.kind == BLOCK
        if BLOCK in (base.kind, index.kind):
            offset = base.number + signed(memory.displacement)
            self.write_to_block(ANYWHERE if memory.index else offset)
            return True
        if value.kind == BLOCK:
            # This may be how it hands the block to its caller.
            through_pointer = bool(memory.base and not memory.index and not memory.displacement)
            self.escaped |= through_pointer
            self.stored |= not through_pointer
        return value.kind == BLOCK

    def _operand(self, instruction: iced.Instruction, n: int) -> Value:
        kind = instruction.op_kind(n)
        if kind == _Kind.REGISTER:
            return self._register(instruction.op_register(n))
        if _Kind.IMMEDIATE8 <= kind <= _Kind.IMMEDIATE32TO64:
            return Value(CONSTANT, signed(instruction.immediate(n)))
        if not (slot := self._slot(instruction)):
            return Value()
        self.spilled &= self.get(slot).kind != BLOCK
        return self.values.get(slot, Value(BLOCK if self.slots_hold_block else OTHER))

    def _register(self, register: int) -> Value:
        value = self.get(_whole(register))
        return Value(GIVEN) if value.kind == ENTRY else value

    def _slot(self, instruction: iced.Instruction) -> tuple[int, int] | None:
        if instruction.memory_index:
            return None
        offset = signed(instruction.memory_displacement)
        if instruction.memory_base == _R.RSP:
            return 0, self.depth + offset
        in_frame = instruction.memory_base == _R.RBP and self.get(_R.RBP).kind != BLOCK
        return (self.returns_to + 1, offset) if in_frame and offset < 0 else None


def _whole(register: int) -> int:
    return int(iced.RegisterExt.full_register(register))  # type: ignore[arg-type]


def _mixed(values: list[Value]) -> Value:
    kind = max((each.kind for each in values), default=OTHER)
    return Value(BLOCK, _ALIGNED) if kind == BLOCK else Value(GIVEN if kind == GIVEN else OTHER)
