"""Go's own table of functions, which stripping leaves in place."""

from typing import NamedTuple

from ebpfprof.common.arrays import I64
from ebpfprof.runtimes.go.worker.functions import GoFunctions
from ebpfprof.runtimes.go.worker.module import is_go
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.hooks import Hooks
from ebpfprof.worker.symbolize.sources import SymbolSources


class References(NamedTuple):
    """Instructions, in the order of their addresses, and the address that each names."""

    places: I64
    targets: I64


class CodeReferences(NamedTuple):
    operands: References
    """What the code loads, stores or takes the address of."""
    calls: References
    """By the addresses that they return to."""
    first_arguments: I64
    """Of each call, if it is a constant address; else 0."""


class GoHooks(Hooks):
    def references(self, elf: ElfFile, functions: GoFunctions) -> CodeReferences | None:
        """None if this processor's code is not understood."""
        return None

    def function_table(self, elf: ElfFile) -> GoFunctions | None:
        return GoFunctions.of(elf)

    def demangle(self, symbol: str) -> str | None:
        """The linker marks the functions that take their arguments on the stack."""
        return symbol.removesuffix(".abi0") if symbol.endswith(".abi0") else None

    def names_problem(self, sources: SymbolSources) -> str | None:
        table = sources.runtime_table
        if isinstance(table, GoFunctions) and table.function_data is None:
            return (
                "inlined calls and their lines are left out, because the table of them was not"
                " found. If it was built with a new Go, upgrade ebpfprof"
            )
        if table is None and sources.binary and is_go(sources.binary):
            return (
                "Go's table of functions was not understood, so names, lines and stacks may be"
                " missing. Build it with Go 1.18 or later, or if it is that new, upgrade ebpfprof"
            )
        return None


HOOKS = GoHooks()
