"""Unwind rules and tables as the BPF unwinder reads them. `struct rule` in tables.h matches."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import U16, U32, Rows


class RuleKind(IntEnum):
    NONE = 0
    """No unwind information covers the address."""
    CFA = 1
    """CFA = register + `cfa_offset`, dereferenced `derefs` times, + `cfa_addend`."""
    PLT = 2
    """CFA = sp + `cfa_offset`, and one word more if `(pc & 15) >= cfa_addend`."""
    SIGNAL = 3
    """The signal trampoline: sp points at a ucontext."""
    ROOT = 4
    """The outermost frame."""
    UNSUPPORTED = 5
    FRAME_POINTER = 6
    """No CFI, but the compiler is known to keep frame pointers here."""
    INDEXED = 7
    """As CFA, but starting from sp + 8 * register, as OpenSSL's Montgomery routines do."""
    MOVABLE_STACK = 8
    """At sp + `cfa_offset` lie a depth and a goroutine, whose stack may have moved since.
    CFA = the top of that stack - the depth + `cfa_addend`."""
    BEFORE_ROOT = 9
    """The byte before an outermost frame's code, whose start is used as a return address."""


class Saved(IntEnum):
    """Where the caller's value of a register is."""

    SAME = 0
    UNKNOWN = 1
    AT_CFA = 2
    """In memory at CFA + offset."""
    AT_REGISTER = 0x40
    """Plus a DWARF register number: in memory at that register + offset."""
    IN_REGISTER = 0x80
    """Plus a DWARF register number: that register + offset."""


RULE = np.dtype(
    [
        ("cfa_offset", "<i4"),
        ("cfa_addend", "<i4"),
        ("fp_offset", "<i4"),
        ("base_offset", "<i4"),
        ("ra_offset", "<i2"),
        ("kind", "u1"),
        ("cfa_register", "u1"),
        ("derefs", "u1"),
        ("ra_saved", "u1"),
        ("fp_saved", "u1"),
        ("base_saved", "u1"),
    ]
)
"""`fp` is the frame pointer (rbp); `base` is the other register that CFAs are based on (rbx)."""


class UnwindTable(NamedTuple):
    """Row i holds from ELF address `origin + pcs[i]` up to the next row. The last is NONE."""

    origin: int
    pcs: U32
    rule_indexes: U16
    rules: Rows
    """Distinct rules, of dtype RULE. Rule 0 is RuleKind.NONE."""
