"""Finds V8's counters in its machine code."""

import iced_x86 as iced


def incremented_fields(code: bytes) -> set[int]:
    """The offsets of the 32-bit fields to which a function adds one."""
    return {
        each.memory_displacement
        for each in iced.Decoder(64, code)
        if each.op0_kind == iced.OpKind.MEMORY and not each.is_ip_rel_memory_operand
        if each.code == iced.Code.INC_RM32
        or (each.code == iced.Code.ADD_RM32_IMM8 and each.immediate8 == 1)
    }
