"""Finds functions by name or pattern, and places their probes."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import numpy as np

from ebpfprof.arch.x86_64.sites import placement
from ebpfprof.arch.x86_64.sites.body import Body
from ebpfprof.arch.x86_64.sites.instructions import ARGUMENT_REGISTERS, Flow
from ebpfprof.arch.x86_64.sites.results import Callees, ResultFinder
from ebpfprof.common.runtimes import any_runtime
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.hooks import ask_runtimes
from ebpfprof.worker.jobs.sites import Exit, Function
from ebpfprof.worker.symbolize.demangle import function_name
from ebpfprof.worker.symbolize.extents import Extents
from ebpfprof.worker.symbolize.plt import Plt
from ebpfprof.worker.symbolize.sources import SymbolSources
from ebpfprof.worker.symbolize.symbol_table import Definition, SymbolKind

_MAX_FOLLOWED = 16
_CLONE = re.compile(r"(?:\.(?:isra|constprop|specialized|clone)\.\d+)+")
_RENAMED = re.compile(r"(?:\.(?:lto_priv|llvm|__uniq)\.\d+|\.localalias(?:\.\d+)?)+")
_PIECE = re.compile(r"\.(?:cold|part|__part)\b")
# They throw, return twice, or look at their return address, as allocators do for a sanitizer.
_NO_RETURN_PROBE = any_runtime(
    lambda each: each.frames.no_return_probe,
    r"_Z(?:n[wa]m|d[la]Pv).*|(?:tc|mi|je|_rjem)_\w+|(?:m|r|s?d)allocx"
    r"|(?:__libc_)?(?:(?:m|c|re|p?v|aligned_)alloc|reallocarray|(?:posix_)?memalign|free)"
    r"|_*(?:mmap(?:64)?|mremap|munmap|strn?dup)"
    r"|_*(?:sig)?setjmp|_*vfork|(?:get|swap)context|dl(?:m?open|v?sym)|backtrace"
    r"|__cxa_(?:re)?throw|_Unwind_.*",
)


@dataclass
class _Match:
    size: int
    arguments: int = 0
    names: list[str] = field(default_factory=list)
    symbols: set[str] = field(default_factory=set)


class FunctionFinder:
    def __init__(self, elf: ElfFile, sources: SymbolSources, early_exits: bool = False) -> None:
        self._exits_of = placement.early_exits if early_exits else placement.exits
        self._elf, self._sources = elf, sources
        own_registers = ask_runtimes(lambda hooks: hooks.argument_registers(elf))
        self._registers = own_registers or ARGUMENT_REGISTERS
        self.own_convention = own_registers is not None
        self._plt, self._extents = Plt(elf), Extents(sources)
        self._matches: dict[int, _Match] = {}
        callees = Callees(elf, sources, self._plt)
        self._results = ResultFinder(
            elf, self._extents, callees, constants_are_rare=not early_exits
        )
        self._past_stores: dict[str, bool] = {}

    def want_results(self, returned: Collection[str], stored: Collection[str]) -> None:
        self._past_stores = dict.fromkeys(returned, True) | dict.fromkeys(stored, False)

    def match_names(self, wanted: Mapping[str, int]) -> None:
        for name, arguments in wanted.items():
            # Of several versions, the default one is what programs call.
            if found := self._sources.find(name):
                self._match(name, name, found, arguments)
            for symbol, found in self._functions_named(f"{name}."):
                if _RENAMED.sub("", _CLONE.sub("", symbol)) == name:
                    self._match(name, symbol, found, arguments)

    def match_addresses(self, wanted: Mapping[str, int], arguments: int = 2) -> None:
        for name, address in wanted.items():
            self._matches.setdefault(address, _Match(0, arguments, symbols={name})).names.append(
                name
            )

    def match_patterns(self, patterns: Sequence[str]) -> None:
        for pattern in patterns:
            for symbol, found in self._functions_named(_surely_in_symbol(pattern), anywhere=True):
                if not _PIECE.search(symbol):
                    name = function_name(symbol)
                    if fnmatchcase(name, pattern) or symbol.partition("@")[0] == pattern:
                        self._match(name, symbol, found, 0)

    def place(self, with_exits: bool, follow: bool, limit: int) -> tuple[list[Function], int]:
        """The functions, and how many more matched."""
        chosen = list(self._matches.items())[:limit]
        placed = [self._place(address, match, with_exits, follow) for address, match in chosen]
        functions = [function for function in placed if function]
        return functions, len(self._matches) - len(functions)

    def _functions_named(
        self, text: str, anywhere: bool = False
    ) -> Iterator[tuple[str, Definition]]:
        for table in self._sources.tables():
            yield from table.functions_with(text.encode(), anywhere)

    def _match(self, name: str, symbol: str, found: Definition, arguments: int) -> None:
        if found.kind in (SymbolKind.FUNCTION, SymbolKind.LABEL):
            match = self._matches.setdefault(found.address, _Match(found.size))
            match.arguments = max(match.arguments, arguments)
            match.symbols.add(symbol.partition("@")[0])
            if name not in match.names:
                match.names.append(name)

    def _place(
        self, address: int, match: _Match, with_exits: bool, follow: bool
    ) -> Function | None:
        extent = (address, address + match.size) if match.size else self._extents.around(address)
        if placement.file_offset(self._elf, address) is None:
            return None
        cold = [
            (found.address, found.address + found.size)
            for symbol in match.symbols
            for _, found in self._functions_named(f"{symbol}.cold")
        ]
        # Without a known end, only the first instruction is known to be this function's.
        end = extent[1] if extent else address + 16
        # Static functions of one name cannot be told apart by their cold parts' names.
        body = Body(self._elf, (address, end), cold if len(cold) == 1 else (), self._extents.around)
        registers = self._registers[: match.arguments]
        sites = placement.entry_sites(self._elf, body, registers, self.own_convention)
        sites = sites if extent else sites[:1]
        past_stores = self._past_stores.get(match.names[0])
        # Another tracer's return probe on the first instruction, though meant for another process,
        # acts on every thread that meets a breakpoint there. So the latest place is the safest.
        late = [] if past_stores is None else [site for site in sites[::-1] if site.emulated]
        if (entry := placement.cheapest(late or sites)) is None:
            return None
        reentered = entry.address in body.targets or sites[0].address in body.targets
        unsafe = (
            self.own_convention
            or any(map(_NO_RETURN_PROBE.fullmatch, match.symbols))
            or any(instruction.loads_sp for instruction in body.instructions.values())
        )
        paired = None if unsafe else placement.cheapest([s for s in sites if not s.sp_moved])
        first = next((i for i in body.instructions.values() if not i.is_padding), None)
        exported, exits = self._sources.dynamic_table, None
        if extent and past_stores is not None:
            exits = self._results.exits(body, past_stores)
        elif extent and with_exits:
            exits = self._exits(body, follow)
        return Function(
            tuple(match.names),
            address,
            end - address if extent else 0,
            entry,
            paired,
            exported=bool(exported and any(map(exported.find, match.symbols))),
            clone=all(map(_CLONE.search, match.symbols)),
            exits=exits,
            jumps_to=first.target
            if first and first.flow is Flow.JUMP and body.leaving == [first]
            else 0,
            reentered=reentered,
            first=sites[0],
        )

    def _exits(self, body: Body, follow: bool) -> list[Exit] | None:
        exits, visited = self._exits_of(self._elf, body), {body.start}
        if exits is None:
            return None
        found: dict[int, Exit] = {}
        while exits:
            way_out = exits.pop(0)
            if follow and way_out.callee in visited:
                continue
            if (
                follow
                and len(visited) < _MAX_FOLLOWED
                and (further := self._callee_exits(way_out.callee))
            ):
                visited.add(way_out.callee)
                exits += further
                continue
            found[way_out.site.address] = way_out
        return list(found.values())

    def _callee_exits(self, address: int) -> list[Exit] | None:
        extent = self._extents.around(address) if address else None
        if extent is None or self._plt.covers(np.array([address], np.uint64))[0]:
            return None
        body = Body(self._elf, (address, extent[1]), (), self._extents.around)
        return self._exits_of(self._elf, body)


def _surely_in_symbol(pattern: str) -> str:
    """Spares most symbols their demangling. Mangling abbreviates, but keeps other words whole."""
    literal = re.sub(r"\[.*\]|operator.*|<.*|std::\w*", "*", pattern)
    return max(re.findall(r"[A-Za-z0-9_]+", literal), key=len, default="")
