"""Finds functions by name or pattern, and places their probes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from ebpfprof.arch import ABI
from ebpfprof.common.runtimes import any_runtime
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.hooks import ask_runtimes
from ebpfprof.worker.jobs.sites import Exit, FindSites, Function
from ebpfprof.worker.sites import exits, placement
from ebpfprof.worker.sites.body import Body
from ebpfprof.worker.sites.callees import Callees
from ebpfprof.worker.symbolize.demangle import function_name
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
    def __init__(self, job: FindSites, elf: ElfFile, sources: SymbolSources) -> None:
        self._job, self._elf, self._sources = job, elf, sources
        self._exits_of = exits.early_exits if job.early_exits else exits.plain_exits
        own_registers = ask_runtimes(lambda hooks: hooks.argument_registers(elf))
        self._registers = own_registers or ABI.arguments
        self.own_convention = own_registers is not None
        self._callees = Callees(elf, sources)

    def place(self) -> tuple[list[Function], int]:
        """The functions, and how many more matched."""
        matches: dict[int, _Match] = {}
        for name, symbol, found, arguments in self._candidates():
            if found.kind in (SymbolKind.FUNCTION, SymbolKind.LABEL):
                match = matches.setdefault(found.address, _Match(found.size))
                match.arguments = max(match.arguments, arguments)
                match.symbols.add(symbol.partition("@")[0])
                match.names += [name] if name not in match.names else []
        placed = (self._place(*each) for each in list(matches.items())[: self._job.limit])
        functions = list(filter(None, placed))
        return functions, len(matches) - len(functions)

    def _candidates(self) -> Iterator[tuple[str, str, Definition, int]]:
        """The wanted name, the symbol, its definition, and the number of arguments to read."""
        for name, arguments in self._job.functions.items():
            # Of several versions, the default one is what programs call.
            if found := self._sources.find(name):
                yield name, name, found, arguments
                if found.kind is SymbolKind.INDIRECT_FUNCTION and self._job.through_resolvers:
                    for address in self._callees.mentioned_by(found.address):
                        yield name, name, Definition(address), arguments
            for symbol, found in self._sources.functions(f"{name}."):
                if _RENAMED.sub("", _CLONE.sub("", symbol)) == name:
                    yield name, symbol, found, arguments
        for name, address in self._job.addresses.items():
            yield name, name, Definition(address), self._job.address_arguments
        for pattern in self._job.patterns:
            for symbol, found in self._sources.functions(_surely_in_symbol(pattern), anywhere=True):
                if not _PIECE.search(symbol):
                    name = function_name(symbol)
                    if fnmatchcase(name, pattern) or symbol.partition("@")[0] == pattern:
                        yield name, symbol, found, 0

    def _place(self, address: int, match: _Match) -> Function | None:
        job, around, name = self._job, self._sources.extents.around, match.names[0]
        extent = (address, address + match.size) if match.size else around(address)
        if placement.file_offset(self._elf, address) is None:
            return None
        cold = [
            (found.address, found.address + found.size)
            for symbol in match.symbols
            for _, found in self._sources.functions(f"{symbol}.cold")
        ]
        # Without a known end, only the first instruction is known to be this function's.
        end = extent[1] if extent else address + 16
        # Static functions of one name cannot be told apart by their cold parts' names.
        body = Body(self._elf, (address, end), cold if len(cold) == 1 else (), around)
        registers = self._registers[: match.arguments]
        sites = list(placement.entry_sites(body, registers, self.own_convention))
        sites = sites if extent else sites[:1]
        wants_result = name in job.results or name in job.stored_results
        # Another tracer's return probe on the first instruction, though meant for another process,
        # acts on every thread that meets a breakpoint there. So the latest place is the safest.
        late = [site for site in sites[::-1] if site.emulated and wants_result]
        if (entry := placement.cheapest(late or sites)) is None:
            return None
        reentered = entry.address in body.targets or sites[0].address in body.targets
        unsafe = (
            self.own_convention
            or any(map(_NO_RETURN_PROBE.fullmatch, match.symbols))
            or any(instruction.switches_stack for instruction in body.instructions.values())
        )
        paired = None if unsafe else placement.cheapest([s for s in sites if not s.sp_moved])
        exported, ways_out = self._sources.dynamic_table, None
        if extent and wants_result:
            past_stores, rare = name not in job.stored_results, not job.early_exits
            ways_out = exits.result_exits(body, self._callees, past_stores, rare)
        elif extent and job.exits:
            ways_out = self._exits(body)
        return Function(
            tuple(match.names),
            address,
            end - address if extent else 0,
            entry,
            paired,
            exported=bool(exported and any(map(exported.find, match.symbols))),
            clone=all(map(_CLONE.search, match.symbols)),
            exits=ways_out,
            reentered=reentered,
            first=sites[0],
        )

    def _exits(self, body: Body) -> list[Exit] | None:
        pending, visited = self._exits_of(body), {body.start}
        if pending is None or not self._job.through_tail_calls:
            return pending
        found: dict[int, Exit] = {}
        for way_out in pending:
            if way_out.callee in visited:
                continue
            if len(visited) < _MAX_FOLLOWED and (further := self._callee_exits(way_out.callee)):
                visited.add(way_out.callee)
                pending += further
            else:
                found[way_out.site.address] = way_out
        return list(found.values())

    def _callee_exits(self, address: int) -> list[Exit] | None:
        around = self._sources.extents.around
        if not address or (extent := around(address)) is None or self._callees.is_stub(address):
            return None
        return self._exits_of(Body(self._elf, (address, extent[1]), (), around))


def _surely_in_symbol(pattern: str) -> str:
    """Spares most symbols their demangling. Mangling abbreviates, but keeps other words whole."""
    literal = re.sub(r"\[.*\]|operator.*|<.*|std::\w*", "*", pattern)
    return max(re.findall(r"[A-Za-z0-9_]+", literal), key=len, default="")
