"""Reads a runtime's machine code, for the functions and offsets that no symbol names."""

from typing import NamedTuple

import iced_x86 as iced
import numpy as np

from ebpfprof.arch.x86_64.instructions import decode
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.jobs.sites import Site
from ebpfprof.worker.sites.body import Body
from ebpfprof.worker.sites.epilogues import Epilogues
from ebpfprof.worker.sites.placement import site_at
from ebpfprof.worker.symbolize.sources import SymbolSources

_MAX_FUNCTION = 1 << 17


class Load(NamedTuple):
    """A word that a function reads: at `base`, or `offset` past the address that `base` holds."""

    sign: int
    base: int
    offset: int | None


class Listing:
    def __init__(self, elf: ElfFile, sources: SymbolSources) -> None:
        self.elf, self._sources = elf, sources

    def address(self, name: str) -> int:
        """0 if there is no such symbol."""
        found = self._sources.find(name)
        return found.address if found else 0

    def start_of(self, address: int) -> int:
        """The start of the function around an address, or 0."""
        return self._extent(address)[0]

    def function(self, address: int) -> list[iced.Instruction]:
        """The whole function around an address; nothing if there is none."""
        start, end = self._extent(address)
        code = self.elf.read(start, min(end - start, _MAX_FUNCTION)) if start else b""
        return list(iced.Decoder(64, code, ip=start))

    def callees(self, address: int) -> list[int]:
        return [i.near_branch_target for i in self.function(address) if i.is_call_near]

    def text_around(self, address: int, reach: int) -> tuple[int, bytes]:
        for segment in self.elf.segments:
            if segment.executable and 0 <= address - segment.address < segment.size:
                start = max(segment.address, address - reach)
                end = min(segment.address + segment.size, address + reach)
                return start, self.elf.read(start, end - start)
        return 0, b""

    def readers(self, variable: int, near: int, reach: int) -> dict[int, int]:
        """The functions that load a variable, each with the number of times."""
        start, code = self.text_around(near, reach)
        if len(code) < 4:
            return {}
        words = np.ndarray(len(code) - 3, "<i4", code, strides=(1,))
        places = np.flatnonzero(words + np.arange(4, len(code) + 1) == variable - start)
        return {
            function: sum(i.ip_rel_memory_address == variable for i in self.function(function))
            for function in {self.start_of(start + place) for place in places[:256].tolist()} - {0}
        }

    def summed_words(self, name: str) -> list[Load] | None:
        """What a getter returns, if that is a plain sum of variables."""
        sums: dict[int, list[Load]] = {}
        for each in self.function(self.address(name)):
            if each.mnemonic == iced.Mnemonic.RET:
                return sums.get(iced.Register.RAX)
            if each.op1_kind != iced.OpKind.MEMORY or each.memory_index:
                if each.mnemonic == iced.Mnemonic.ENDBR64:
                    continue
                return None
            sign = -1 if each.mnemonic == iced.Mnemonic.SUB else 1
            if each.is_ip_rel_memory_operand:
                load = Load(sign, each.ip_rel_memory_address, None)
            elif len(held := sums.get(each.memory_base, [])) == 1 and held[0].offset is None:
                load = Load(sign, held[0].base, each.memory_displacement)
            else:
                return None
            if each.mnemonic == iced.Mnemonic.MOV:
                sums[each.op0_register] = [load]
            elif each.mnemonic in (iced.Mnemonic.ADD, iced.Mnemonic.SUB):
                sums[each.op0_register] = [*sums.get(each.op0_register, []), load]
            else:
                return None
        return None

    def site(self, instruction: iced.Instruction) -> Site | None:
        (seen,) = decode(self.elf.read(instruction.ip, instruction.len), instruction.ip)
        return site_at(self.elf, seen)

    def sites_before(self, address: int) -> list[Site]:
        """The cheapest sites that are passed exactly when this instruction is reached."""
        body = Body(self.elf, self._extent(address), (), self._extent)
        here = body.instructions[address]
        sites = Epilogues(body).sites_before(here) or []
        if body.understood and len({site.address for site in sites}) == len(sites):
            return sites
        return [site] if (site := site_at(self.elf, here)) else []

    def _extent(self, address: int) -> tuple[int, int]:
        return self._sources.extents.around(address) or (0, 0)


def displacements(instructions: list[iced.Instruction]) -> list[int]:
    """The offsets in the operands that are relative to a register, in order."""
    return [
        each.memory_displacement
        for each in instructions
        if each.memory_base not in (iced.Register.NONE, iced.Register.RIP, iced.Register.RSP)
        and each.mnemonic != iced.Mnemonic.NOP
    ]
