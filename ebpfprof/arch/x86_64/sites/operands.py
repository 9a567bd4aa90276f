"""What a function's instructions refer to. That shows how a runtime lays out its structures."""

from typing import NamedTuple

import iced_x86 as iced

from ebpfprof.arch.x86_64.sites.body import MAX_BYTES
from ebpfprof.worker.elf.file import ElfFile

_NO_STRUCTURE = (iced.Register.NONE, iced.Register.RSP)


class Operands(NamedTuple):
    fields: set[int]
    """Offsets from a register."""
    written_fields: set[int]
    addresses: list[int]
    """Of the variables whose address it takes."""
    written_variables: set[int]
    counters: list[int]
    """Variables that it adds to atomically."""
    callees: list[int]


def operands(elf: ElfFile, start: int, size: int) -> Operands:
    found, pointers = Operands(set(), set(), [], set(), [], []), dict[int, int]()
    for each in iced.Decoder(64, elf.read(start, min(size, MAX_BYTES)), ip=start):
        written = each.op0_kind == iced.OpKind.MEMORY and each.mnemonic != iced.Mnemonic.CMP
        if each.is_call_near:
            found.callees.append(each.near_branch_target)
        elif each.mnemonic == iced.Mnemonic.XADD and each.memory_base in pointers:
            found.counters.append(pointers[each.memory_base] + each.memory_displacement)
        elif each.is_ip_rel_memory_operand and each.mnemonic == iced.Mnemonic.LEA:
            found.addresses.append(each.ip_rel_memory_address)
            pointers[each.op0_register] = each.ip_rel_memory_address
            continue
        elif each.is_ip_rel_memory_operand:
            if written and not each.is_call_near_indirect:
                found.written_variables.add(each.ip_rel_memory_address)
        elif each.memory_base not in _NO_STRUCTURE and each.mnemonic != iced.Mnemonic.NOP:
            found.fields.add(each.memory_displacement)
            if written:
                found.written_fields.add(each.memory_displacement)
        pointers.clear()
    return found
