"""Which function a PLT stub leads to. Stubs have no symbols, so their jump is decoded."""

import re
from typing import NamedTuple

import numpy as np

from ebpfprof.arch.x86_64.disassembly import ENDBR
from ebpfprof.common.arrays import I64, U64, Bools, Rows
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.elf.records import PLT_SECTIONS, RELOCATION, records

_R_GLOB_DAT, _R_JUMP_SLOT, _R_IRELATIVE = 6, 7, 37
# [endbr64] [mov $index, %r11d, from mold] [bnd] jmp *slot(%rip)
_JUMP = re.compile(ENDBR + rb"?(?:\x41\xbb....)?\xf2?\xff\x25(....)", re.DOTALL)
_SHORT_STUB = re.compile(rb"\xff\x25....\x66\x90", re.DOTALL)


class Callee(NamedTuple):
    symbol: int
    """An index into the dynamic symbols, or 0 for an indirect function of this file."""
    resolver: int


class Plt:
    def __init__(self, binary: ElfFile) -> None:
        self._binary = binary
        self._sections = [
            header for name in PLT_SECTIONS if (header := binary.section_header(name))
        ]
        self._relocations: dict[str, Rows] = {}

    def covers(self, addresses: U64) -> Bools:
        covered = np.zeros(len(addresses), bool)
        for section in self._sections:
            covered |= addresses - np.uint64(section.address) < np.uint64(section.size)
        return covered

    def may_cover(self, addresses: U64) -> Bools:
        """Without section headers a stub can be anywhere."""
        return self.covers(addresses) | (not self._binary.sections)

    def callee(self, address: int) -> Callee | None:
        section = next((s for s in self._sections if 0 <= address - s.address < s.size), None)
        slot = self._slot(address, section.address if section else 0)
        if slot is None:
            return None
        # Outside .plt.got a jump through an ordinary GOT slot is a function's own tail call.
        return self.callee_in(slot, (".rela.plt", ".rela.dyn") if section else (".rela.plt",))

    def callee_in(
        self, slot: int, tables: tuple[str, ...] = (".rela.plt", ".rela.dyn")
    ) -> Callee | None:
        """The function whose address the loader puts in a slot of the GOT."""
        for table in tables:
            relocations = self._table(table)
            for found in relocations[relocations["slot"] == slot][:1]:
                return Callee(int(found["symbol"]), int(found["addend"]))
        return None

    def slot_for(self, symbols: I64) -> int | None:
        """The GOT's slot for one of these dynamic symbols; rather one that is not filled lazily."""
        for table in (".rela.dyn", ".rela.plt") if len(symbols) else ():
            relocations = self._table(table)
            for slot in relocations["slot"][np.isin(relocations["symbol"], symbols)][:1]:
                return int(slot)
        return None

    def _slot(self, address: int, base: int) -> int | None:
        for size, pattern in ((8, _SHORT_STUB), (16, _JUMP)):
            start = address - (address - base) % size
            code = self._binary.read(start, size)
            if pattern.match(code) and (jump := _JUMP.match(code)):
                return (start + jump.end() + int.from_bytes(jump[1], "little", signed=True)) % 2**64
        return None

    def _table(self, name: str) -> Rows:
        if name not in self._relocations:
            tags, data = self._binary.dynamic, b""
            if section := self._binary.section(name):
                data = section.data
            elif name == ".rela.plt" and "DT_JMPREL" in tags:
                data = self._binary.read(tags["DT_JMPREL"], tags.get("DT_PLTRELSZ", 0))
            rows = records(data, RELOCATION)
            calls = np.isin(rows["type"], (_R_GLOB_DAT, _R_JUMP_SLOT, _R_IRELATIVE))
            self._relocations[name] = rows[calls]
        return self._relocations[name]
