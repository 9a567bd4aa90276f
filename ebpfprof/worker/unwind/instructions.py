"""Splits the programs of many FDEs into call frame instructions, all at once."""

from enum import IntEnum

import numpy as np

from ebpfprof.common.arrays import I64, U8, Bools, Rows, ranges
from ebpfprof.worker.elf.encoding import PADDING, lebs

FEW_PROGRAMS = 48
"""With fewer programs left than this, a step of numpy costs more than a loop in Python."""


class Op(IntEnum):
    """DW_CFA opcodes. The last three keep an operand in their low six bits."""

    NOP = 0x00
    ADVANCE_LOC1 = 0x02
    ADVANCE_LOC2 = 0x03
    ADVANCE_LOC4 = 0x04
    OFFSET_EXTENDED = 0x05
    RESTORE_EXTENDED = 0x06
    UNDEFINED = 0x07
    SAME_VALUE = 0x08
    REGISTER = 0x09
    REMEMBER_STATE = 0x0A
    RESTORE_STATE = 0x0B
    DEF_CFA = 0x0C
    DEF_CFA_REGISTER = 0x0D
    DEF_CFA_OFFSET = 0x0E
    DEF_CFA_EXPRESSION = 0x0F
    EXPRESSION = 0x10
    OFFSET_EXTENDED_SF = 0x11
    DEF_CFA_SF = 0x12
    DEF_CFA_OFFSET_SF = 0x13
    VAL_OFFSET = 0x14
    VAL_OFFSET_SF = 0x15
    VAL_EXPRESSION = 0x16
    GNU_ARGS_SIZE = 0x2E
    GNU_NEGATIVE_OFFSET_EXTENDED = 0x2F
    ADVANCE_LOC = 0x40
    OFFSET = 0x80
    RESTORE = 0xC0


# A digit is that many bytes, "n" a LEB128 number, and "b" the block whose size was that number.
_OPERANDS = {
    "": (Op.NOP, Op.REMEMBER_STATE, Op.RESTORE_STATE, Op.ADVANCE_LOC, Op.RESTORE),
    "1": (Op.ADVANCE_LOC1,),
    "2": (Op.ADVANCE_LOC2,),
    "4": (Op.ADVANCE_LOC4,),
    "n": (
        *(Op.RESTORE_EXTENDED, Op.UNDEFINED, Op.SAME_VALUE, Op.DEF_CFA_REGISTER),
        *(Op.DEF_CFA_OFFSET, Op.DEF_CFA_OFFSET_SF, Op.GNU_ARGS_SIZE, Op.OFFSET),
    ),
    "nn": (
        *(Op.OFFSET_EXTENDED, Op.REGISTER, Op.DEF_CFA, Op.OFFSET_EXTENDED_SF, Op.DEF_CFA_SF),
        *(Op.VAL_OFFSET, Op.VAL_OFFSET_SF, Op.GNU_NEGATIVE_OFFSET_EXTENDED),
    ),
    "nb": (Op.DEF_CFA_EXPRESSION,),
    "nnb": (Op.EXPRESSION, Op.VAL_EXPRESSION),
}
_OPS = np.array([byte & 0xC0 or byte for byte in range(256)], np.uint8)
_SHAPES = {int(op): shape for shape, ops in _OPERANDS.items() for op in ops}
_SHAPE_OF_BYTE = [_SHAPES.get(op) for op in _OPS.tolist()]
_UNKNOWN_SIZE = 1 << 30
_FIXED_SIZE = np.array(
    [_UNKNOWN_SIZE if s is None else 1 + (int(s) if s.isdigit() else 0) for s in _SHAPE_OF_BYTE]
)
_NUMBERS = np.array([(shape or "").count("n") for shape in _SHAPE_OF_BYTE], np.uint8)
_HAS_BLOCK = np.array(["b" in (shape or "") for shape in _SHAPE_OF_BYTE])


class Instructions:
    """For each FDE in turn: a NOP, then its CIE's instructions and its own, without their NOPs."""

    def __init__(self, data: U8, fdes: Rows) -> None:
        count = len(fdes)
        nop, ones = np.full(count, len(data) - 1), np.ones(count, np.int64)
        sources = np.column_stack([nop, fdes["cie_program"], fdes["program"]]).ravel()
        sizes = np.column_stack([ones, fdes["cie_program_size"], fdes["program_size"]]).ravel()
        self.code: U8 = np.append(data.take(ranges(sources, sizes)), np.zeros(PADDING, np.uint8))
        cie_starts, own_starts, ends = np.cumsum(sizes).reshape(-1, 3).T

        programs = np.append(cie_starts, own_starts), np.append(own_starts, ends)
        is_start, overrun = _follow(self.code, *programs)
        is_start &= self.code != Op.NOP
        is_start[cie_starts - 1] = True
        self.offsets: I64 = np.flatnonzero(is_start)
        """Where each instruction is in `code`."""
        self.ops: U8 = _OPS.take(self.code.take(self.offsets))
        self.firsts: I64 = self.offsets.searchsorted(cie_starts - 1)
        """For each FDE, its leading NOP."""
        self.owners: I64 = np.arange(count).repeat(np.diff(self.firsts, append=len(self.offsets)))
        """Each instruction's FDE."""
        self.initials: I64 = np.asarray(self.offsets.searchsorted(own_starts) - 1)
        """For each FDE, its CIE's last instruction."""
        self.broken: Bools = overrun[:count] | overrun[count:]
        """For each FDE, whether it has an unknown opcode or ends inside an instruction."""


def _after(code: U8, offsets: I64) -> I64:
    """Where the instructions that start at `offsets` end."""
    opcodes = code.take(offsets)
    ends: I64 = offsets + _FIXED_SIZE.take(opcodes)
    numbers = _NUMBERS.take(opcodes)
    for count in (1, 2):
        which = np.flatnonzero(numbers >= count)
        if len(which):
            value, after = lebs(code, ends[which])
            block = _HAS_BLOCK.take(opcodes[which]) & (numbers[which] == count)
            size = np.minimum(value.view(np.uint64), _UNKNOWN_SIZE).view(np.int64)
            ends[which] = after + size * block
    return ends


def _follow(code: U8, starts: I64, ends: I64) -> tuple[Bools, Bools]:
    """Which bytes start an instruction, and which programs run past their end."""
    is_start = np.zeros(len(code), bool)
    overrun = np.zeros(len(starts), bool)
    programs = np.flatnonzero(starts < ends)
    at, ends = starts[programs], ends[programs]
    while len(programs) > FEW_PROGRAMS:
        is_start[at] = True
        at = _after(code, at)
        overrun[programs[at > ends]] = True
        going = np.flatnonzero(at < ends)
        programs, at, ends = programs[going], at[going], ends[going]

    # For the longest programs, decode at every byte, and then only hop.
    rest = ranges(at, ends - at)
    steps = (_after(code, rest) - rest).data
    visited = bytearray(len(rest))
    limit = 0
    for program, size in zip(programs.tolist(), (ends - at).tolist(), strict=True):
        position, limit = limit, limit + size
        while position < limit:
            visited[position] = True
            position += steps[position]
        overrun[program] = position > limit
    is_start[rest] = np.frombuffer(visited, bool)
    return is_start, overrun
