"""Where probes go in a binary."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec
from msgspec import field

from ebpfprof.arch import ABI
from ebpfprof.worker.job import Job

if TYPE_CHECKING:
    from ebpfprof.worker.elf.file import ElfFile
    from ebpfprof.worker.symbolize.sources import SymbolSources

MAX_ARGUMENTS = 12


class Argument(msgspec.Struct, frozen=True, array_like=True):
    """`base + index * scale + offset`, or the memory there. Registers go by their 64-bit names."""

    base: str = ""
    offset: int = 0
    size: int = 8
    """In bytes, negative if signed; 0 if the place is not understood, and then it reads as 0."""
    in_memory: bool = False
    index: str = ""
    scale: int = 1


FIRST_ARGUMENT = Argument(ABI.arguments[0])
RESULT = Argument(ABI.result)


class Site(msgspec.Struct, frozen=True, array_like=True):
    """An instruction to probe."""

    address: int
    offset: int
    """The instruction's offset in the file."""
    emulated: bool
    """The kernel need not single-step it, which takes a second trap."""
    sp_moved: int = 0
    """Bytes between the stack pointer and the return address."""
    arguments: tuple[Argument, ...] = ()
    semaphore: int = 0
    """The file offset of a counter that the kernel raises while a marker is probed."""
    condition: int | None = None
    """The condition code of a branch that counts only when it is taken."""
    late: bool = False
    """It must not be attached before the loader has finished with the file."""


class Exit(msgspec.Struct, frozen=True, array_like=True):
    site: Site
    tail_call: bool = False
    callee: int = 0
    """The target of a direct tail call."""
    symbol: str = ""
    """The callee of a tail call that the loader binds to another file."""


class Function(msgspec.Struct, frozen=True):
    names: tuple[str, ...]
    """The wanted names that stand for it: linker names, or demangled ones for patterns."""
    address: int
    size: int
    entry: Site
    paired: Site | None
    """The site for an entry probe and a uretprobe; None if a uretprobe is known to be unsafe."""
    exported: bool = False
    clone: bool = False
    """A compiler's copy, whose arguments may differ from the source's."""
    exits: list[Exit] | None = None
    """None if they were not asked for, or cannot all be probed."""
    reentered: bool = False
    """A loop leads back to `entry`, so one call may hit it many times, in the same frame."""
    first: Site | None = None
    """The earliest instruction that can serve as `entry`."""

    @property
    def entry_apart(self) -> Site:
        """The entry to probe together with `exits`. It is none of their conditional branches."""
        branches = {e.site.offset for e in self.exits or () if e.site.condition is not None}
        return self.first if self.first and self.entry.offset in branches else self.entry


class Marker(msgspec.Struct, frozen=True):
    provider: str
    name: str
    site: Site


class Sites(msgspec.Struct, frozen=True):
    functions: list[Function] = []
    markers: list[Marker] = []
    symbols: dict[str, int] = {}
    has_symtab: bool = False
    dynamic: bool = False
    own_convention: bool = False
    """Its code follows a runtime's own calling convention, not that of C."""
    left_out: int = 0
    """Functions that matched, but were beyond the limit or cannot be probed."""
    callees: list[Function] = []
    """Functions that other files jump to, where a collector has asked for those too."""

    def function(self, name: str) -> Function | None:
        """The function of that name. The original is preferred to a compiler's clones."""
        named = [function for function in self.functions if name in function.names]
        return min(named, key=lambda f: (f.clone, not f.exported), default=None)


class FindSites(Job[Sites]):
    """Files: the binary, then what may be its debug files."""

    urgent = cacheable = True
    seconds = 30.0

    functions: dict[str, int] = field(default_factory=dict)
    """Linker names, each with the number of its arguments that a probe needs."""
    patterns: list[str] = field(default_factory=list)
    """Globs on demangled names."""
    exits: bool = False
    through_tail_calls: bool = False
    """A tail call within the binary is replaced by the exits of its callee."""
    through_resolvers: bool = False
    """An indirect function is replaced by those that its resolver can choose."""
    markers: list[str] = field(default_factory=list)
    """Globs on `provider:name`."""
    symbols: list[str] = field(default_factory=list)
    limit: int = 256
    """The most functions to place."""
    addresses: dict[str, int] = field(default_factory=dict)
    """Functions that have no symbol, by the names to give them."""
    address_arguments: int = 2
    early_exits: bool = False
    """Cheaper exits, a few instructions early. Argument 0 is the result, if a register has it."""
    results: list[str] = field(default_factory=list)
    """Functions that get cheap exits which all have the result, and know the stack's depth."""
    stored_results: list[str] = field(default_factory=list)
    """As `results`, but the exits come after the functions' last stores."""
    offsets: dict[str, list[int]] = field(default_factory=dict)
    """Functions, each with offsets of fields that its code must use: see `checked`."""
    runtime: str = ""
    """The runtime whose `Hooks.find_sites` runs the search, if any."""

    def run(self, files: Sequence[int]) -> Sites:
        from ebpfprof.worker.elf.file import ElfFile
        from ebpfprof.worker.hooks import Hooks, all_hooks
        from ebpfprof.worker.symbolize.sources import SymbolSources

        elf = ElfFile(files[0])
        hooks = all_hooks().get(self.runtime, Hooks())
        return hooks.find_sites(self, elf, SymbolSources.of(elf, files[1:]))

    def search(self, elf: "ElfFile", sources: "SymbolSources") -> Sites:
        from ebpfprof.arch.machine_code import machine_code
        from ebpfprof.worker.sites.functions import FunctionFinder
        from ebpfprof.worker.sites.markers import find_markers

        finder = FunctionFinder(self, elf, sources)
        functions, left_out = finder.place()
        symbols = {name: found.address for name in self.symbols if (found := sources.find(name))}
        for name, offsets in self.offsets.items():
            found = sources.find(name)
            if found and machine_code().used_fields(elf, found.address, found.size) >= set(offsets):
                symbols[checked(name)] = found.address
        return Sites(
            functions,
            list(find_markers(elf, sources, self.markers)) if self.markers else [],
            symbols,
            has_symtab=sources.static_table is not None,
            dynamic="DT_NEEDED" in elf.dynamic or "DT_SONAME" in elf.dynamic,
            own_convention=finder.own_convention,
            left_out=left_out,
        )


def checked(function: str) -> str:
    """The key in `Sites.symbols` which says that the function uses all of its `offsets`."""
    return f"{function} checked"
