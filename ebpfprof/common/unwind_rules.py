"""Unwind rules and tables, as the worker makes them for the BPF unwinder."""

from enum import IntEnum
from typing import NamedTuple

import msgspec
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
    INDEXED = 6
    """As CFA, but starting from sp + 8 * register, as OpenSSL's Montgomery routines do."""
    MOVABLE_STACK = 7
    """At sp + `cfa_offset` lie a depth and a goroutine, whose stack may have moved since.
    CFA = the top of that stack - the depth + `cfa_addend`."""
    BEFORE_ROOT = 8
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


class Rule(NamedTuple):
    """`fp` is the frame pointer; `base` is the other register that CFAs are based on."""

    kind: int
    cfa_register: int = 0
    cfa_offset: int = 0
    derefs: int = 0
    cfa_addend: int = 0
    ra_saved: int = Saved.SAME
    ra_offset: int = 0
    fp_saved: int = Saved.SAME
    fp_offset: int = 0
    base_saved: int = Saved.SAME
    base_offset: int = 0

    def fits(self) -> bool:
        wide = (self.cfa_offset, self.cfa_addend, self.fp_offset, self.base_offset)
        return abs(self.ra_offset) < 1 << 15 and max(wide) < 1 << 31 and min(wide) >= -(1 << 31)


RULE = np.dtype([(name, "<i4") for name in Rule._fields])
"""For the way from the worker. The kernel's `struct rule` has members of the same names."""


class UnwindTable(msgspec.Struct):
    """Row i holds from ELF address `origin + pcs[i]` up to the next row. The last is NONE."""

    origin: int
    pcs: U32
    rule_indexes: U16
    packed_rules: bytes

    @property
    def rules(self) -> Rows:
        """Distinct rules. Rule 0 is RuleKind.NONE."""
        return np.frombuffer(self.packed_rules, RULE)
