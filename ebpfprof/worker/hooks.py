"""What a language runtime may add to the worker's reading of a binary.

A runtime defines `HOOKS` in its module `worker`. If it reads machine code, it does so in a module
named after the processor, such as `x86_64`, whose `HOOKS` is used instead.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Protocol, TypeVar

from ebpfprof import arch
from ebpfprof.common.arrays import U64
from ebpfprof.common.runtimes import all_runtimes
from ebpfprof.common.symbols import Symbol
from ebpfprof.worker.elf.file import ElfFile

if TYPE_CHECKING:
    from ebpfprof.worker.jobs.code import CodeObject, Positions
    from ebpfprof.worker.jobs.sites import FindSites, Sites
    from ebpfprof.worker.symbolize.sources import SymbolSources
    from ebpfprof.worker.symbolize.symbol_table import Definition
    from ebpfprof.worker.unwind.table import TableBuilder

T = TypeVar("T")


class FunctionTable(Protocol):
    """A runtime's own table of a binary's functions. It goes before symbols and DWARF."""

    nbytes: int

    def definition(self, name: str) -> "Definition | None": ...

    def symbols(self, addresses: U64) -> Iterator[tuple[int, list[Symbol]]]:
        """For each address that it covers: its index, and its functions, outermost first."""


class Hooks:
    """Those before `find_sites` are called for every binary, so each must recognise its own."""

    def add_unwind_rows(self, builder: "TableBuilder", elf: ElfFile, debug: ElfFile | None) -> None:
        """Adds to the rows from .eh_frame, or corrects them."""

    def function_table(self, elf: ElfFile) -> FunctionTable | None:
        return None

    def names_problem(self, sources: "SymbolSources") -> str | None:
        """What the binary's frames lack, and why."""
        return None

    def demangle(self, symbol: str) -> str | None:
        return None

    def argument_registers(self, elf: ElfFile) -> tuple[str, ...] | None:
        """Only for a calling convention of its own, whose stacks are taken to grow and move."""
        return None

    def find_sites(self, job: "FindSites", elf: ElfFile, sources: "SymbolSources") -> "Sites":
        """Runs a `FindSites` that names this runtime, to find what has no symbol as well."""
        return job.search(elf, sources)

    def find_settings(self, series: str, elf: ElfFile, sources: "SymbolSources") -> dict[str, int]:
        """The members of its walker's settings that are read from machine code."""
        return {}

    def symbolize_code(self, series: str, code: "CodeObject", at: "Positions") -> Iterable[Symbol]:
        """A symbol for each position in a code object that its walker has sent."""
        raise NotImplementedError


@functools.cache
def all_hooks() -> dict[str, Hooks]:
    """By the runtime's name."""
    found = {}
    for name, runtime in all_runtimes().items():
        for part in (runtime.part("worker"), runtime.part(arch.NAME)):
            if hooks := getattr(part, "HOOKS", None):
                found[name] = hooks
    return found


def ask_runtimes(question: Callable[[Hooks], T | None]) -> T | None:
    """The first answer that a runtime gives."""
    return next(filter(None, map(question, all_hooks().values())), None)
