"""Where the calls and tail calls of one file lead."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ebpfprof.arch.machine_code import Instruction, machine_code
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.sites.body import Body, Extent, swept_extent
from ebpfprof.worker.symbolize.plt import Plt
from ebpfprof.worker.symbolize.sources import SymbolSources
from ebpfprof.worker.symbolize.symbol_table import SymbolKind

_RETURNING_FIRST_ARGUMENT = ("memset", "memcpy", "memmove")


class _Callee(NamedTuple):
    address: int = 0
    """0 unless this file defines it."""
    name: str = ""
    """If the loader binds it."""


class Callees:
    def __init__(self, elf: ElfFile, sources: SymbolSources) -> None:
        self._elf, self._sources, self._plt = elf, sources, Plt(elf, sources)
        self._bodies: dict[int, Body] = {}

    def is_stub(self, address: int) -> bool:
        return bool(self._plt.covers(np.array([address], np.uint64))[0])

    def body_at(self, address: int) -> Body:
        if address not in self._bodies:
            extent = address, self._extent_around(address)[1]
            self._bodies[address] = Body(self._elf, extent, (), self._extent_around)
        return self._bodies[address]

    def of(self, transfer: Instruction) -> _Callee:
        if transfer.slot:
            name, resolver = self._plt.callee_in(transfer.slot)
        elif self.is_stub(transfer.target):
            name, resolver = self._plt.callee(transfer.target)
        else:
            return _Callee(transfer.target)
        if resolver:
            return _Callee(name=self._copiers.get(resolver, ""))
        own = self._sources.find(name) if name else None
        return _Callee(own.address if own and own.kind is SymbolKind.FUNCTION else 0, name)

    def mentioned_by(self, function: int) -> list[int]:
        """The functions whose addresses it takes."""
        slots = {each.slot for each in self.body_at(function).instructions.values() if each.slot}
        return sorted(at for at in slots if (self._sources.extents.around(at) or [0])[0] == at)

    def returns_first_argument(self, transfer: Instruction) -> bool:
        """Whether the callee does, unless it fails. Such functions are too hot to probe."""
        address, name = self.of(transfer)
        if name in _RETURNING_FIRST_ARGUMENT or address in self._copiers:
            return True
        return bool(address and machine_code().checks_syscall_result(self._elf.read(address, 16)))

    def _extent_around(self, address: int) -> Extent:
        return self._sources.extents.around(address) or swept_extent(self._elf, address)

    @cached_property
    def _copiers(self) -> dict[int, str]:
        """By address, which for an indirect function is that of its resolver."""
        found = {name: self._sources.find(name) for name in _RETURNING_FIRST_ARGUMENT}
        return {symbol.address: name for name, symbol in found.items() if symbol}
