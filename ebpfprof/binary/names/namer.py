"""Names the addresses of one binary from the best source that covers each."""

from functools import cached_property, lru_cache

import numpy as np

from ebpfprof.arrays import U64
from ebpfprof.binary.names.demangle import function_name, limited
from ebpfprof.binary.names.lines import Lines, Place
from ebpfprof.binary.names.plt import Plt
from ebpfprof.binary.names.sources import Sources, unless_corrupt
from ebpfprof.binary.unwind import function_ranges
from ebpfprof.symbols import NameSource, Symbol

_function_name = lru_cache(maxsize=4096)(function_name)


class Namer:
    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self._lines = next((Lines(file) for file in sources.dwarf), None)
        self._plt = sources.binary and Plt(sources.binary)

    @property
    def source(self) -> NameSource:
        if self._lines:
            return NameSource.DEBUG_INFO
        if self.sources.static_table or self.sources.mini_table:
            return NameSource.SYMTAB
        return NameSource.DYNSYM if self.sources.dynamic_table else NameSource.NONE

    @property
    def nbytes(self) -> int:
        ranges = vars(self).get("_ranges", ())
        lines = self._lines.nbytes if self._lines else 0
        return self.sources.nbytes + lines + sum(column.nbytes for column in ranges)

    def symbols(self, module_name: str, addresses: U64) -> list[list[Symbol]]:
        """For each address: its function, then those inlined into it, outermost first."""
        names = self._sized_symbols(addresses)
        chains = self._lines.places(addresses) if self._lines else [[]] * len(names)
        missing = [n for n, name in enumerate(names) if not name]
        starts = dict(zip(missing, self._function_starts(addresses[missing]), strict=True))
        # Most addresses share their answer with others, and so can share its memory.
        plain: dict[str, list[Symbol]] = {}
        result = []
        for n, (name, chain) in enumerate(zip(names, chains, strict=True)):
            if not name:
                address = int(addresses[n])
                name = (chain and chain[0].symbol) or self._label(address, starts[n])
            if not name:
                start = address if starts[n] is None else starts[n]
                stub = self._plt and unless_corrupt(self._stub_name, address)
                text = stub or limited(f"{module_name}+{start:#x}")
                result.append(plain.setdefault(text, [Symbol(text, named=bool(stub))]))
            elif chain:
                result.append(_with_inlined(name, chain))
            else:
                if name not in plain:
                    plain[name] = [Symbol(_function_name(name))]
                result.append(plain[name])
        return result

    def _sized_symbols(self, addresses: U64) -> list[str]:
        names = np.full(len(addresses), "", object)
        missing = np.arange(len(addresses))
        for table in self.sources.tables():
            functions, which = np.unique(
                table.functions_at(addresses[missing]), return_inverse=True
            )
            found = [table.best_alias(f) if f >= 0 else "" for f in functions.tolist()]
            names[missing] = np.array(found, object)[which]
            missing = missing[functions[which] < 0]
            if not len(missing):
                break
        return list(names)

    @cached_property
    def _ranges(self) -> tuple[U64, U64]:
        ranges = self.sources.binary and unless_corrupt(function_ranges, self.sources.binary)
        return ranges or (np.empty(0, np.uint64), np.empty(0, np.uint64))

    def _function_starts(self, addresses: U64) -> list[int | None]:
        """The first address of the FDE around each address."""
        if not len(addresses) or not len(self._ranges[0]):
            return [None] * len(addresses)
        starts, ends = self._ranges
        nearest = np.searchsorted(starts, addresses, side="right") - 1
        inside = ((nearest >= 0) & (addresses < ends[nearest])).tolist()
        return [s if ok else None for s, ok in zip(starts[nearest].tolist(), inside, strict=True)]

    def _label(self, address: int, function_start: int | None) -> str:
        """Assembly often leaves out a symbol's size. Then something else must vouch for it."""
        for table in self.sources.tables():
            if label := table.label_before(address):
                start, name = label
                if function_start is not None:
                    if start >= function_start:
                        return name
                elif table is self.sources.static_table and self._unbroken(start, address):
                    return name
        return ""

    def _unbroken(self, start: int, address: int) -> bool:
        """No section or FDE begins or ends between two addresses."""
        span = np.array([start, address], np.uint64)
        first, last = np.searchsorted(self._ranges[0], span, side="right")
        if first != last or (first and start < self._ranges[1][first - 1]):
            return False
        sections = (section for file in self.sources.files for section in file.sections)
        return any(
            s.address and s.address <= start <= address < s.address + s.size for s in sections
        )

    def _stub_name(self, address: int) -> str:
        callee = self._plt and self._plt.callee(address)
        if not callee:
            return ""
        if callee.symbol == 0:
            (name,) = self._sized_symbols(np.array([callee.resolver], np.uint64))
        else:
            table = self.sources.dynamic_table
            name = table.name(callee.symbol) if table else ""
        return name and f"{_function_name(name)}@plt"


def _with_inlined(symbol: str, chain: list[Place]) -> list[Symbol]:
    # The symbol table names the outermost function, so that debug info does not change its name.
    outer, *inlined = chain
    if ".part." in symbol and inlined and inlined[0].symbol == outer.symbol:
        outer, *inlined = inlined  # GCC describes a split-off part as inlined into itself.
    return [
        Symbol(_function_name(symbol), outer.file, outer.line),
        *(Symbol(_function_name(p.symbol), p.file, p.line) for p in inlined if p.symbol),
    ]
