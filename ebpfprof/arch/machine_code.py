"""The interface through which the worker reads a processor's machine code."""

from __future__ import annotations

import enum
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ebpfprof import arch

if TYPE_CHECKING:
    from ebpfprof.common.arrays import I64
    from ebpfprof.common.unwind_rules import Rule
    from ebpfprof.worker.elf.file import ElfFile
    from ebpfprof.worker.jobs.sites import Argument
    from ebpfprof.worker.symbolize.sources import SymbolSources
    from ebpfprof.worker.unwind.table import TableBuilder

Flow = enum.Enum("Flow", "NEXT BRANCH JUMP CALL RETURN TRAP INVALID")


class Effect(NamedTuple):
    written: frozenset[str]
    """The registers that the instruction changes."""
    copy: tuple[str, str, int] | None
    """(to, source, addend), if it sets `to` to a register plus a constant. The source is empty
    for a constant alone."""
    stores: bool
    """It writes to memory that another thread may see."""


class Instruction(Protocol):
    address: int
    end: int
    flow: Flow
    target: int
    """0 unless it is a relative jump, branch or call."""
    slot: int
    """The address of its operand in memory, if that is relative to the pc; else 0."""
    condition: int | None
    """A branch's condition code, as bpf/arch/ tests it. Flipping its lowest bit negates it."""
    is_nop: bool
    is_padding: bool
    has_optional_prefix: bool
    """A jump may skip its first byte."""
    switches_stack: bool

    @property
    def probeable(self) -> bool: ...

    @property
    def emulated(self) -> bool:
        """The kernel need not single-step it when it is probed."""

    @property
    def effect(self) -> Effect: ...

    def is_switch(self, previous: Instruction | None) -> bool:
        """Whether an indirect jump is that of a switch statement, and not a tail call."""


class MemoryCall(NamedTuple):
    address: int
    name: str
    arguments: tuple[int | None, ...]
    """Five of them, where they are constant. For `flags | constant`, the constant."""


Fate = enum.Enum("Fate", "RETURNED KEPT UNCLEAR")
"""Of a block on one path through a function. It is KEPT if it is filled or its address stored."""
SizeSource = enum.Enum("SizeSource", "GIVEN CONSTANT OTHER")
"""A size is GIVEN if it is computed from the function's arguments."""
CalleeOf = Callable[[Instruction], tuple[int, str]]
"""A callee's address if it is in the same file, and its name if the loader binds it."""


class BlockFlow(NamedTuple):
    """What a function does with the result of a call, if that is a block of memory."""

    fates: set[Fate]
    uses: set[int]
    """The instructions that write to the block, store its address or pass that to a callee."""
    checks: set[int]
    """The branches that are taken if the allocation has failed."""


class MachineCode(NamedTuple):
    decode: Callable[[bytes, int], list[Instruction]]
    """The instructions in some code, which lies at the given address."""
    direct_calls: Callable[[int, bytes], tuple[I64, I64]]
    """The addresses and targets of whatever looks like a relative call in a chunk of code."""
    memory_calls: Callable[[ElfFile], list[MemoryCall]]
    """A binary's calls of mmap, mremap, mprotect and madvise, in order."""
    call_before: Callable[[ElfFile, int], Instruction | None]
    """What looks like a call that returns to this address."""
    transfers: Callable[[ElfFile, range], Iterator[Instruction]]
    """A function's calls, and its jumps that may leave it."""
    follow_result: Callable[[ElfFile, range, Instruction, CalleeOf, bool], BlockFlow]
    """For a call in a function. The flag says that the block comes in a variable on the stack."""
    size_sources: Callable[[ElfFile, range, Instruction, Sequence[int]], Iterator[SizeSource]]
    """For each path to a call. The numbers tell which arguments are sizes, if that is known."""
    used_fields: Callable[[ElfFile, int, int], set[int]]
    """The offsets from registers that the function with this start and size uses."""
    checks_syscall_result: Callable[[bytes], object]
    """Whether a function's first 16 bytes are those of musl's __syscall_ret."""
    plt_slot: Callable[[ElfFile, int, int], int | None]
    """The GOT slot of the PLT stub around an address, given the start of its section."""
    marker_operand: Callable[[str, int, SymbolSources], Argument | None]
    """Parses an assembler's operand in the note of the USDT marker at an address."""
    cfa_idiom: Callable[[bytes], Rule | None]
    """Recognises the DWARF expressions for a CFA that make a PLT or an INDEXED rule."""
    correct_rows: Callable[[TableBuilder, ElfFile], None]
    """Replaces the unwind rows of the C library's code where its CFI misleads."""
    derive_rows: Callable[[TableBuilder, ElfFile, ElfFile | None], None]
    """Adds unwind rows for code that has none yet. The last argument is the debug file."""


@functools.cache
def machine_code() -> MachineCode:
    """The host's implementation. It imports parsers, so only the worker may call this."""
    found: MachineCode = importlib.import_module(f"{arch.__name__}.{arch.NAME}.code").MACHINE_CODE
    return found
