"""What an address is called. Shared by the code that finds names and the code that stores them."""

from enum import IntEnum

import msgspec


class BlockUse(IntEnum):
    """What a frame's code does with the result of its call, if that is a block of memory."""

    UNKNOWN = 0
    PASSES_ON = 1
    """It is a wrapper: it was given the size, and returns the block."""
    KEEPS = 2
    """It fills the block, or stores its address."""


class Symbol(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """A demangled function name without its parameter list, and a place in its source."""

    function: str
    file: str | None = None
    line: int | None = None
    named: bool = True
    """False for `module+0xSTART`."""
    start_line: int | None = None
    """Where the function begins. Profile-guided compilers count a profile's lines from there."""
    full_name: str | None = None
    """With the type arguments that `function` leaves out, as its compiler knows it."""
    block_use: BlockUse = BlockUse.UNKNOWN


class NameSource(IntEnum):
    """The best source of names that a module had. A higher one replaces a lower one."""

    NONE = 0
    DYNSYM = 1
    SYMTAB = 2
    DEBUG_INFO = 3
