"""Names the addresses of one binary from the best source that covers each."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from ebpfprof.common.arrays import I64, U64, Bools
from ebpfprof.common.symbols import NameSource, Symbol
from ebpfprof.worker.symbolize.demangle import function_name, limited
from ebpfprof.worker.symbolize.lines import Lines
from ebpfprof.worker.symbolize.plt import Plt
from ebpfprof.worker.symbolize.sources import SymbolSources
from ebpfprof.worker.symbolize.symcache import SourceLocation

_function_name = lru_cache(maxsize=8192)(function_name)


class Symbolizer:
    def __init__(self, sources: SymbolSources, lines: Lines | None) -> None:
        self.sources = sources
        self._lines = lines
        self.split = lines.split if lines else None
        self._plt = Plt(sources.binary, sources) if sources.binary else None

    @property
    def source(self) -> NameSource:
        if self._lines:
            return NameSource.DEBUG_INFO
        if self.sources.static_table or self.sources.mini_table or self.sources.runtime_table:
            return NameSource.SYMTAB
        return NameSource.DYNSYM if self.sources.dynamic_table else NameSource.NONE

    @property
    def nbytes(self) -> int:
        return self.sources.nbytes + (self._lines.nbytes if self._lines else 0)

    def symbols(self, module_name: str, addresses: U64) -> list[list[Symbol]]:
        """For each address: its function, then those inlined into it, outermost first."""
        if not self.sources.runtime_table:
            return self._native_symbols(module_name, addresses)
        found = dict(self.sources.runtime_table.symbols(addresses))
        if rest := [n for n in range(len(addresses)) if n not in found]:
            found.update(zip(rest, self._native_symbols(module_name, addresses[rest]), strict=True))
        return [found[n] for n in range(len(addresses))]

    def _native_symbols(self, module_name: str, addresses: U64) -> list[list[Symbol]]:
        names, which = self._sized_symbols(addresses)
        # The addresses of a function share one answer, and its memory, until lines tell them apart.
        answers = [[Symbol(_function_name(name))] for name in names]
        result = [answers[n] for n in which.tolist()]
        missing = np.flatnonzero(np.array([not name for name in names])[which])
        if len(missing):
            others = self._without_symbol(module_name, addresses[missing])
            for n, answer in zip(missing.tolist(), others, strict=True):
                result[n] = answer
        if self._lines:
            # No unit lists a PLT stub, so asking for one would have all unlisted units indexed.
            stubs = self._plt.covers(addresses) if self._plt else np.zeros(len(addresses), bool)
            asked = np.flatnonzero(~stubs)
            for n, chain in zip(
                asked.tolist(), self._lines.locations(addresses[asked]), strict=True
            ):
                if chain:
                    result[n] = _with_lines(result[n][0], names[which[n]], chain)
        return result

    def _sized_symbols(self, addresses: U64) -> tuple[list[str], I64]:
        """Mangled names, some of them empty, and each address's place among them."""
        names = [""]
        which = np.zeros(len(addresses), np.int64)
        missing = np.arange(len(addresses))
        for table in self.sources.tables():
            found, places = table.names_at(addresses[missing])
            which[missing] = places + len(names)
            names += found
            missing = missing[np.array([not name for name in found], bool)[places]]
            if not len(missing):
                break
        return names, which

    def _without_symbol(self, module_name: str, addresses: U64) -> list[list[Symbol]]:
        starts, has_fde = self.sources.extents.starts(addresses)
        distinct, which = np.unique(starts, return_inverse=True)
        module = limited(module_name)
        answers = [[Symbol(f"{module}+{start:#x}", named=False)] for start in distinct.tolist()]
        result = [answers[n] for n in which.tolist()]
        for n, name in (*self._labels(addresses, starts, has_fde), *self._stubs(addresses)):
            if name:
                result[n] = [Symbol(name)]
        return result

    def _labels(self, addresses: U64, starts: U64, has_fde: Bools) -> Iterator[tuple[int, str]]:
        """Assembly often leaves out a symbol's size. Then an FDE or a full table must bound it."""
        for table in reversed(list(self.sources.tables())):
            labels = table.labels_before(addresses)
            # Only a full table shows that no other function starts in between.
            doubtful = ~has_fde & (table is self.sources.static_table)
            for n in np.flatnonzero((labels > 0) & ((labels >= starts) | doubtful)).tolist():
                label = int(labels[n])
                if label >= starts[n] or self.sources.extents.unbroken(label, int(addresses[n])):
                    yield n, _function_name(table.label_name(label))

    def _stubs(self, addresses: U64) -> Iterator[tuple[int, str]]:
        if self._plt is None:
            return
        for n in np.flatnonzero(self._plt.may_cover(addresses)).tolist():
            name, resolver = self._plt.callee(int(addresses[n]))
            if resolver:
                name = self._sized_symbols(np.array([resolver], np.uint64))[0][-1]
            yield n, name and f"{_function_name(name)}@plt"


def _with_lines(function: Symbol, mangled: str, chain: list[SourceLocation]) -> list[Symbol]:
    outer, *inlined = chain
    if ".part." in mangled and inlined and inlined[0].symbol == outer.symbol:
        outer, *inlined = inlined  # GCC describes a split-off part as inlined into itself.
    # The symbol table names the outermost function, so that debug info does not change its name.
    if function.named or not outer.symbol:
        symbols = [Symbol(function.function, outer.file, outer.line, function.named)]
    else:
        symbols = [Symbol(_function_name(outer.symbol), outer.file, outer.line)]
    symbols += [Symbol(_function_name(name), file, line) for name, file, line in inlined if name]
    return symbols
