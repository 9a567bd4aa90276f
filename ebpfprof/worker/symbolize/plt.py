"""Which function a PLT stub leads to. Stubs have no symbols, so their jump is decoded."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ebpfprof.arch import ABI
from ebpfprof.arch.machine_code import machine_code
from ebpfprof.common.arrays import U64, Bools, Rows
from ebpfprof.worker.elf.file import BadBinary, ElfFile, unless_corrupt
from ebpfprof.worker.elf.records import PLT_SECTIONS, RELOCATION, records
from ebpfprof.worker.symbolize.sources import SymbolSources

_TAGS = {".rela.plt": ("DT_JMPREL", "DT_PLTRELSZ"), ".rela.dyn": ("DT_RELA", "DT_RELASZ")}


class Callee(NamedTuple):
    name: str = ""
    """The dynamic symbol that the loader binds."""
    resolver: int = 0
    """Or else the address of the resolver of an indirect function in this file."""


class Plt:
    def __init__(self, binary: ElfFile, sources: SymbolSources) -> None:
        self._binary, self._sources = binary, sources
        self._sections = list(filter(None, map(binary.section_header, PLT_SECTIONS)))
        self._relocations: dict[str, Rows] = {}

    def covers(self, addresses: U64) -> Bools:
        covered = np.zeros(len(addresses), bool)
        for section in self._sections:
            covered |= addresses - np.uint64(section.address) < np.uint64(section.size)
        return covered

    def may_cover(self, addresses: U64) -> Bools:
        """Without section headers a stub can be anywhere."""
        return self.covers(addresses) | (not self._binary.sections)

    def callee(self, address: int) -> Callee:
        """It is empty if there is no stub at the address, or if the file is damaged."""
        section = next((s for s in self._sections if 0 <= address - s.address < s.size), None)
        start = section.address if section else 0
        slot = unless_corrupt(machine_code().plt_slot, self._binary, address, start)
        # Outside .plt.got a jump through an ordinary GOT slot is a function's own tail call.
        return self.callee_in(slot, _TAGS if section else [".rela.plt"]) if slot else Callee()

    def callee_in(self, slot: int, tables: Iterable[str] = _TAGS) -> Callee:
        """The function whose address the loader puts in a slot of the GOT."""
        with suppress(BadBinary):
            for rows in map(self._table, tables):
                for _, _, symbol, addend in rows[rows["slot"] == slot][:1].tolist():
                    if not symbol:
                        return Callee(resolver=addend)
                    table = self._sources.dynamic_table
                    return Callee(table.name(symbol) if table else "")
        return Callee()

    def slots_for(self, name: str) -> list[int]:
        """The GOT's slots for a dynamic symbol; those that are filled lazily come last."""
        table = self._sources.dynamic_table
        symbols = table.indexes_of(name) if table else ()
        tables = map(self._table, (".rela.dyn", ".rela.plt") if len(symbols) else ())
        return [int(at) for rows in tables for at in rows["slot"][np.isin(rows["symbol"], symbols)]]

    def _table(self, name: str) -> Rows:
        if name not in self._relocations:
            data = self._binary.dynamic_table(*_TAGS[name])
            if not data and (section := self._binary.section(name)):  # A static program's.
                data = section.data
            rows = records(data, RELOCATION)
            self._relocations[name] = rows[np.isin(rows["type"], ABI.call_relocations)]
        return self._relocations[name]
