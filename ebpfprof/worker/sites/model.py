"""What a search for probe sites finds. Addresses are ELF addresses."""

import msgspec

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


FIRST_ARGUMENT = Argument("rdi")
"""Where a C function gets it, as in bpf/arch/x86_64.h."""
RESULT = Argument("rax")


class Site(msgspec.Struct, frozen=True, array_like=True):
    """An instruction to probe."""

    address: int
    offset: int
    """In the file."""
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
    """Of a direct tail call."""
    symbol: str = ""
    """Of a tail call that the loader binds to another file."""


class Function(msgspec.Struct, frozen=True):
    names: tuple[str, ...]
    """The wanted names that stand for it: linker names, or demangled ones for patterns."""
    address: int
    size: int
    entry: Site
    paired: Site | None
    """For an entry probe with a return probe; None if a return probe is known to be unsafe."""
    exported: bool = False
    clone: bool = False
    """A compiler's copy, whose arguments may differ from the source's."""
    exits: list[Exit] | None = None
    """None if they were not asked for, or cannot all be probed."""
    jumps_to: int = 0
    """Where it leads, if it is nothing but a jump."""
    reentered: bool = False
    """A loop leads back to `entry`, so one call may hit it many times, in the same frame."""
    first: Site | None = None

    @property
    def entry_apart(self) -> Site:
        """For use with `exits`: never a branch that is an exit only when it is taken."""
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
    go: bool = False
    left_out: int = 0
    """Functions that matched, but were beyond the limit or cannot be probed."""
    callees: list[Function] = []
    """Functions that other files jump to, where a collector has asked for those too."""

    def function(self, name: str) -> Function | None:
        """The original before its copies."""
        named = [function for function in self.functions if name in function.names]
        return min(named, key=lambda f: (f.clone, not f.exported), default=None)
