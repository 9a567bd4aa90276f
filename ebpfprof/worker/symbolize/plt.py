"""Which function a PLT stub leads to. Stubs have no symbols, so their jump is decoded."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ebpfprof.arch import ABI
from ebpfprof.arch.machine_code import machine_code
from ebpfprof.common.arrays import I64, U64, Bools, Rows
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.elf.records import PLT_SECTIONS, RELOCATION, records

_TAGS = {".rela.plt": ("DT_JMPREL", "DT_PLTRELSZ"), ".rela.dyn": ("DT_RELA", "DT_RELASZ")}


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
        slot = machine_code().plt_slot(self._binary, address, section.address if section else 0)
        if slot is None:
            return None
        # Outside .plt.got a jump through an ordinary GOT slot is a function's own tail call.
        return self.callee_in(slot, _TAGS if section else [".rela.plt"])

    def callee_in(self, slot: int, tables: Iterable[str] = _TAGS) -> Callee | None:
        """The function whose address the loader puts in a slot of the GOT."""
        for table in tables:
            relocations = self._table(table)
            for found in relocations[relocations["slot"] == slot][:1]:
                return Callee(int(found["symbol"]), int(found["addend"]))
        return None

    def slots_for(self, symbols: I64) -> list[int]:
        """The GOT's slots for these dynamic symbols; those that are filled lazily come last."""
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
