"""The chains of nested calls in a BPF object, with their stacks as Linux 6.1 counts them."""

import functools
import struct

from elftools.elf.elffile import ELFFile

_INSTRUCTION = struct.Struct("<BBhi")
_FRAME_POINTER = 10
_CALL, _LOAD_ADDRESS, _MOVE, _ADD = 0x85, 0x18, 0xBF, 0x07
_LOAD, _STORE_CONSTANT, _STORE = 1, 2, 3
_CALLS_FUNCTION = 1
_FRAME_ALIGNMENT = 32


def _frame_bytes(code):
    offsets, copies = [-1], set()
    for opcode, registers, offset, constant in code:
        target, source = registers & 15, registers >> 4
        base = {_LOAD: source, _STORE_CONSTANT: target, _STORE: target}.get(opcode & 7)
        if base == _FRAME_POINTER:
            offsets.append(offset)
        elif opcode == _MOVE and source == _FRAME_POINTER:
            copies.add(target)
        elif opcode == _ADD and target in copies:
            copies.remove(target)
            offsets.append(constant)
    return -(min(offsets) // _FRAME_ALIGNMENT) * _FRAME_ALIGNMENT


def chains(path):
    """Each is a tuple of (function, bytes), from a program to a function that calls no other."""
    with open(path, "rb") as file:
        elf = ELFFile(file)
        symbols = list(elf.get_section_by_name(".symtab").iter_symbols())
        functions = {
            (each["st_shndx"], each["st_value"]): each
            for each in symbols
            if each["st_info"]["type"] == "STT_FUNC"
        }
        sections = {index: elf.get_section(index) for index, _ in functions}
        data = {index: section.data() for index, section in sections.items()}
        relocated = {
            (index, each["r_offset"]): symbols[each["r_info_sym"]]
            for index, section in sections.items()
            if (table := elf.get_section_by_name(f".rel{section.name}"))
            for each in table.iter_relocations()
        }

    def callee(section, at, opcode, registers, constant):
        symbol = relocated.get((section, at))
        if opcode == _CALL and registers >> 4 == _CALLS_FUNCTION:
            section, at = (symbol["st_shndx"], symbol["st_value"]) if symbol else (section, at)
            return section, at + 8 * (constant + 1)
        if opcode == _LOAD_ADDRESS and symbol:  # of a callback, or of a map
            return symbol["st_shndx"], symbol["st_value"] + constant
        return None

    @functools.cache
    def below(section, start):
        function = functions[section, start]
        code = list(_INSTRUCTION.iter_unpack(data[section][start : start + function["st_size"]]))
        callees = {
            callee(section, start + 8 * index, opcode, registers, constant)
            for index, (opcode, registers, _, constant) in enumerate(code)
        }
        rests = [rest for each in callees & functions.keys() for rest in below(*each)]
        return [((function.name, _frame_bytes(code)), *rest) for rest in rests or [()]]

    programs = [place for place in functions if sections[place[0]].name != ".text"]
    return [chain for place in programs for chain in below(*place)]
