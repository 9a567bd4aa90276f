"""What the operands of a function, or of a USDT marker, refer to."""

import re
from typing import NamedTuple

import iced_x86 as iced

from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.jobs.sites import Argument
from ebpfprof.worker.sites.body import MAX_BYTES
from ebpfprof.worker.symbolize.sources import SymbolSources

_NAMES = {
    register: re.sub(r"(?<=\d)l", "b", name.lower())  # iced's R8L is an assembler's r8b.
    for name, register in vars(iced.Register).items()
    if name.isupper() and iced.RegisterExt.is_gpr(register) and not name.endswith("H")
} | {iced.Register.RIP: "rip"}
_WHOLE_REGISTERS = {name: _NAMES[iced.RegisterExt.full_register(r)] for r, name in _NAMES.items()}
"""By an assembler's name for its low part."""
_NO_STRUCTURE = (iced.Register.NONE, iced.Register.RSP)
_NUMBER = r"[-+]?(?:0x[0-9a-f]{1,16}|[1-9]\d{0,19}|0)"
_MEMORY = re.compile(
    rf"(?P<before>{_NUMBER})?\+?(?P<symbol>[A-Za-z_.][\w.$]*)?(?P<after>{_NUMBER})?"
    r"\((?:%(?P<base>\w+))?(?:,%(?P<index>\w+)(?:,(?P<scale>[1248]))?)?\)"
)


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


def marker_operand(text: str, address: int, sources: SymbolSources) -> Argument | None:
    """Such as `%eax`, `$5`, `-16(%rbp)`, `(%rax,%rdx,4)` or `8+heap(%rip)`."""
    if text[:1] == "%" and text[1:] in _WHOLE_REGISTERS:
        return Argument(_WHOLE_REGISTERS[text[1:]])
    if re.fullmatch(rf"\${_NUMBER}", text):
        return Argument("", int(text[1:], 0))
    if not (parts := _MEMORY.fullmatch(text)):
        return None
    base, index = (parts[which] or "" for which in ("base", "index"))
    offset = sum(int(parts[which] or "0", 0) for which in ("before", "after"))
    if parts["symbol"]:
        if (symbol := sources.find(parts["symbol"])) is None:
            return None
        offset += symbol.address - (address if base == "rip" else 0)
    if any(name and _WHOLE_REGISTERS.get(name) != name for name in (base, index)):
        return None
    return Argument(base, offset, in_memory=True, index=index, scale=int(parts["scale"] or 1))
