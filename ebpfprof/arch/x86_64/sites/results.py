"""Places probes that see what a function returns, without replacing its return address."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ebpfprof.arch.x86_64.sites import placement
from ebpfprof.arch.x86_64.sites.body import Body, Extent, swept_extent
from ebpfprof.arch.x86_64.sites.epilogues import MAX_EPILOGUE, Endings
from ebpfprof.arch.x86_64.sites.instructions import CHECKS_SYSCALL_RESULT, SP, Flow, Instruction
from ebpfprof.worker.elf.file import ElfFile, unless_corrupt
from ebpfprof.worker.jobs.sites import FIRST_ARGUMENT, RESULT, Argument, Exit, Site
from ebpfprof.worker.symbolize.extents import Extents
from ebpfprof.worker.symbolize.plt import Plt
from ebpfprof.worker.symbolize.sources import SymbolSources
from ebpfprof.worker.symbolize.symbol_table import SymbolKind

_MAX_FOLLOWED = 32
_RETURNING_FIRST_ARGUMENT = ("memset", "memcpy", "memmove")


class _Callee(NamedTuple):
    address: int = 0
    """0 unless this file defines it."""
    name: str = ""
    """If the loader binds it."""


class Callees:
    """Where the calls and tail calls of one file lead."""

    def __init__(self, elf: ElfFile, sources: SymbolSources, plt: Plt) -> None:
        self._elf, self._sources, self._plt = elf, sources, plt

    def of(self, transfer: Instruction) -> _Callee:
        if transfer.slot:
            bound = unless_corrupt(self._plt.callee_in, transfer.slot)
        elif self._plt.covers(np.array([transfer.target], np.uint64))[0]:
            bound = unless_corrupt(self._plt.callee, transfer.target)
        else:
            return _Callee(transfer.target)
        table = self._sources.dynamic_table
        if bound and not bound.symbol:
            return _Callee(name=self._copiers.get(bound.resolver, ""))
        name = table.name(bound.symbol) if bound and table else ""
        own = self._sources.find(name) if name else None
        return _Callee(own.address if own and own.kind is SymbolKind.FUNCTION else 0, name)

    def returns_first_argument(self, transfer: Instruction) -> bool:
        """Or fails. All of a program calls these, so a probe inside one would be dear."""
        address, name = self.of(transfer)
        if name in _RETURNING_FIRST_ARGUMENT or address in self._copiers:
            return True
        return bool(address and CHECKS_SYSCALL_RESULT.match(self._elf.read(address, 16)))

    @cached_property
    def _copiers(self) -> dict[int, str]:
        """By address, which for an indirect function is that of its resolver."""
        found = {name: self._sources.find(name) for name in _RETURNING_FIRST_ARGUMENT}
        return {symbol.address: name for name, symbol in found.items() if symbol}


class ResultFinder:
    def __init__(
        self, elf: ElfFile, extents: Extents, callees: Callees, *, constants_are_rare: bool
    ) -> None:
        """A constant result is rare if it means a failure, as an allocator's does."""
        self._elf, self._extents, self._callees = elf, extents, callees
        self._constants_are_rare = constants_are_rare
        self._bodies: dict[int, Body] = {}

    def exits(self, body: Body, past_stores: bool) -> list[Exit] | None:
        """Each call passes one of these, with the result as argument 0, and calls nothing more.

        Tail calls are followed within the file. Those that remain have no argument. Unless
        `past_stores`, the function has stored all that it will. None if any cannot be probed.
        """
        found: list[Exit] = []
        bodies, visited = [body], {body.start}
        for body in bodies:
            if not body.understood or len(bodies) > _MAX_FOLLOWED:
                return None
            returning = []
            for way_out in body.leaving:
                callee = self._callees.of(way_out)
                if way_out.flow is Flow.RETURN or self._callees.returns_first_argument(way_out):
                    returning.append(way_out)
                elif not callee.address:
                    if (site := placement.exit_site(self._elf, way_out)) is None:
                        return None
                    found.append(Exit(site, tail_call=True, symbol=callee.name))
                elif callee.address not in visited:
                    visited.add(callee.address)
                    bodies.append(self._body_at(callee.address))
            rules = _Rules(past_stores, self._constants_are_rare)
            if (
                sites := _Epilogues(self._elf, body, self._callees, rules).sites(returning)
            ) is None:
                return None
            found += map(Exit, sites)
        return list(dict.fromkeys(found))

    def _extent_around(self, address: int) -> Extent:
        return self._extents.around(address) or swept_extent(self._elf, address)

    def _body_at(self, address: int) -> Body:
        if address not in self._bodies:
            extent = address, self._extent_around(address)[1]
            self._bodies[address] = Body(self._elf, extent, (), self._extent_around)
        return self._bodies[address]


class _Held(NamedTuple):
    """Where two values are just before an instruction runs."""

    result: Argument
    frame: Argument = Argument(SP)
    """The place of the return address."""


class _Rules(NamedTuple):
    past_stores: bool
    constants_are_rare: bool


class _Epilogues:
    """Walks back from each way out to the last instructions that the kernel emulates."""

    def __init__(self, elf: ElfFile, body: Body, callees: Callees, rules: _Rules) -> None:
        self._elf, self._body, self._callees = elf, body, callees
        self._rules = rules
        self._endings = Endings(body)
        # The entry's probe may be there, and the kernel runs two at one place in no fixed order.
        entry = placement.entry_sites(elf, body, (), stack_grows=False)
        self._avoided = {site.address for site in entry if site.emulated}

    def sites(self, ways_out: list[Instruction]) -> list[Site] | None:
        found: dict[int, Site] = {}
        for way_out in ways_out:
            held = _Held(RESULT if way_out.flow is Flow.RETURN else FIRST_ARGUMENT)
            if way_out.flow is Flow.BRANCH:
                sites = self._branch(way_out, way_out.condition, held)
            else:
                sites = self._reaching(way_out, held, MAX_EPILOGUE)
            if sites is None:
                return None
            for site in sites:
                other = found.setdefault(site.address, site)
                if (other.arguments, other.sp_moved) != (site.arguments, site.sp_moved):
                    self._avoided.add(site.address)
                    return self.sites(ways_out)
                if other.condition != site.condition:  # It leads out whichever way it goes.
                    found[site.address] = Site(
                        site.address, site.offset, site.emulated, site.sp_moved, site.arguments
                    )
        return list(found.values())

    def _reaching(self, here: Instruction, held: _Held, steps: int) -> list[Site] | None:
        itself = self._at(here, held)
        # A single step on a rare path costs less than a probe on the hot branch before it.
        rare = self._rules.constants_are_rare and not held.result.base
        if itself and (here.emulated or rare):
            return itself
        if not steps or here.address == self._body.start or not self._endings.traceable:
            return itself
        ways = [
            self._passing(previous, condition, held, steps - 1)
            for previous, condition in self._endings.predecessors(here)
        ]
        sites = [site for way in ways for site in way or ()]
        better = any(site.emulated for site in sites) or not itself
        return sites if ways and all(ways) and better else itself

    def _passing(
        self, here: Instruction, condition: int | None, after: _Held, steps: int
    ) -> list[Site] | None:
        if here.flow is Flow.BRANCH:
            return self._branch(here, condition, after)
        if here.flow is Flow.JUMP:
            return self._at(here, after)
        if here.flow is Flow.CALL:
            copies = self._rules.past_stores and self._callees.returns_first_argument(here)
            if copies and after.result == RESULT:
                return self._reaching(here, after._replace(result=FIRST_ARGUMENT), steps)
            return None
        result, frame = (_undone(here, value) for value in after)
        if (
            result is None
            or frame is None
            or (here.effect().stores and not self._rules.past_stores)
        ):
            return None
        return self._reaching(here, _Held(result, frame), steps)

    def _branch(self, branch: Instruction, condition: int | None, held: _Held) -> list[Site] | None:
        return None if condition is None else self._at(branch, held, condition)

    def _at(
        self, here: Instruction, held: _Held, condition: int | None = None
    ) -> list[Site] | None:
        offset = placement.file_offset(self._elf, here.address)
        depth = held.frame.offset if held.frame.base == SP else self._body.depths.get(here.address)
        if offset is None or depth is None or not here.probeable or here.address in self._avoided:
            return None
        return [
            Site(here.address, offset, here.emulated, depth, (held.result,), condition=condition)
        ]


def _undone(instruction: Instruction, value: Argument) -> Argument | None:
    """Where a value was before the instruction ran, if it was anywhere."""
    written, copy, _ = instruction.effect()
    if not value.base or value.base not in written:
        return value
    if copy and copy[0] == value.base:
        source, offset = copy[1], value.offset + copy[2]
    elif (constant := instruction.constant) is not None:
        source, offset = "", value.offset + constant
    else:
        return None
    return Argument(source, offset) if abs(offset) < placement.MAX_OFFSET else None
