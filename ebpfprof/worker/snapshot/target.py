"""The process that a snapshot is taken of: its memory, binaries and threads."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from ebpfprof.arch import PAGE_SIZE
from ebpfprof.common.arrays import I64
from ebpfprof.common.runtimes import all_runtimes
from ebpfprof.worker.elf.file import ElfFile, unless_corrupt
from ebpfprof.worker.jobs.detect_runtimes import DetectRuntimes, Evidence
from ebpfprof.worker.snapshot.memory import Memory
from ebpfprof.worker.snapshot.spans import Spans
from ebpfprof.worker.symbolize.sources import SymbolSources

T = TypeVar("T")

_RED_ZONE = 128
_LARGEST_GUARD = 1 << 20
_THREAD_BLOCK_BYTES = 2 * PAGE_SIZE


class Binary:
    """An ELF file and its debug files. It lasts from one snapshot to the next."""

    def __init__(self, files: Sequence[int]) -> None:
        self.elf = ElfFile(files[0])
        self.sources = SymbolSources.of(self.elf, files[1:])
        self._remembered: dict[Hashable, Any] = {}

    def remember(self, key: Hashable, compute: Callable[[], T]) -> T:
        """For what is costly and follows from the file alone."""
        if key not in self._remembered:
            self._remembered[key] = compute()
        value: T = self._remembered[key]
        return value

    @cached_property
    def runtimes(self) -> dict[str, Evidence]:
        job = DetectRuntimes({name: each.signature for name, each in all_runtimes().items()})
        return unless_corrupt(job.run, [self.elf.fd]) or {}


@dataclass
class Module:
    """A binary as the process has mapped it."""

    name: str
    binary: Binary
    bias: int
    """Added to the file's addresses."""
    spans: Spans
    """Its mappings, with the .bss."""

    def address_of(self, symbol: str) -> int | None:
        """Of a function or variable, by its mangled name. It need not be exported."""
        found = self.binary.remember(("symbol", symbol), lambda: self.binary.sources.find(symbol))
        return found.address + self.bias if found else None

    def variables_at(self, addresses: I64) -> tuple[list[str], I64]:
        """The mangled names of the variables that cover the addresses, and each address's index
        among them. The name is empty where none is known."""
        if table := next(self.binary.sources.tables(), None):
            return table.variables_at((addresses - self.bias).astype(np.uint64))
        return [""], np.zeros(len(addresses), np.int64)


@dataclass
class Target:
    memory: Memory
    modules: list[Module]
    """The executable comes first."""
    stack_pointers: Sequence[int] = ()
    """Of the threads that were blocked in the kernel."""
    kept: dict[Hashable, Any] = field(default_factory=dict)
    """For readers to keep small things from one snapshot of this process to the next."""
    problems: list[str] = field(default_factory=list)
    """Readers add a sentence for each part that they could not read."""

    def module_at(self, address: int) -> Module | None:
        region = self.memory.region_at(address)
        return self._modules_by_start.get(region.start) if region else None

    @cached_property
    def stacks(self) -> Spans:
        """The mappings of the threads' stacks, which hold their thread-local variables too."""
        found = [region[:2] for region in self.memory.regions if region.path == "[stack]"]
        for start, end in self._above_guards():
            inside = any(start <= pointer < end for pointer in self.stack_pointers)
            if inside or self._ends_in_thread_block(end):
                found.append((start, end))
        return Spans.of(found)

    @cached_property
    def stacks_in_use(self) -> Spans:
        """Without what calls that have returned left below a known stack pointer."""
        pointers = np.array(self.stack_pointers, np.int64)
        pointers = np.sort(pointers[self.stacks.holds(pointers)])
        stacks, lowest = np.unique(self.stacks.ends.searchsorted(pointers), return_index=True)
        return self.stacks - Spans(self.stacks.starts[stacks], pointers[lowest] - _RED_ZONE)

    @cached_property
    def _modules_by_start(self) -> dict[int, Module]:
        starts = np.array([region.start for region in self.memory.regions])
        return {
            start: module
            for module in self.modules
            for start in starts[module.spans.holds(starts)].tolist()
        }

    def _above_guards(self) -> Iterator[tuple[int, int]]:
        memory, guards = self.memory, self.memory.residency.guards
        for guard, region in itertools.pairwise(memory.regions):
            guarded = guard.permissions == "---p" and guard.end == region.start
            small = guard.end - guard.start <= _LARGEST_GUARD
            if guarded and small and region.anonymous and region.writable:
                yield region.start, region.end
        for number, (_, start) in enumerate(guards):
            if around := memory.region_at(start):
                yield start, min([around.end, *guards.starts[number + 1 : number + 2].tolist()])

    def _ends_in_thread_block(self, end: int) -> bool:
        """The C libraries put it at the top of the stack, and it holds a pointer to itself."""
        addresses = np.arange(end - _THREAD_BLOCK_BYTES, end, 8)
        return bool((self.memory.array(addresses[0], len(addresses), np.int64) == addresses).any())


def modules_of(memory: Memory, binaries: Iterable[tuple[tuple[int, int], Binary]]) -> list[Module]:
    """Those of the binaries, each with its device and inode, that are loaded."""
    modules = []
    for file, binary in binaries:
        own = [region for region in memory.regions if region.file == file]
        code = (region for region in own if region.permissions[2] == "x")
        biases = (
            region.start - region.offset + segment.offset - segment.address
            for region in code
            for segment in binary.elf.code_segments()
            if segment.offset - PAGE_SIZE < region.offset < segment.offset + segment.size
        )
        if (bias := next(biases, None)) is not None:
            spans = Spans.of([(bias + binary.elf.segments[0].address, bias + binary.elf.end)])
            name = own[0].path.removesuffix(" (deleted)").rpartition("/")[2]
            modules.append(Module(name, binary, bias, spans | Spans.of(r[:2] for r in own)))
    return modules
