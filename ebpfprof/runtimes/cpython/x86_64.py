"""Reads the machine code of CPython's loop."""

from iced_x86 import Decoder


def jump_targets(code: bytes, address: int) -> list[int]:
    instructions = Decoder(64, code, ip=address)
    return [i.near_branch_target for i in instructions if i.is_jcc_near or i.is_jmp_near]
