"""Turns one row of CFI, as DWARF defines it, into a rule for the unwinder."""

from enum import IntEnum
from typing import NamedTuple

from ebpfprof.arch import ABI
from ebpfprof.arch.machine_code import machine_code
from ebpfprof.common.unwind_rules import Rule, RuleKind, Saved
from ebpfprof.worker.unwind.expressions import CFA, Value, reduce
from ebpfprof.worker.unwind.table import ROOT, SIGNAL, UNSUPPORTED

TRACKED = (ABI.dwarf.ra, ABI.dwarf.fp, ABI.dwarf.base, ABI.dwarf.sp)
HOW_BITS = 3
_IN_UCONTEXT = tuple(Value(ABI.dwarf.sp, offset, 1) for offset in ABI.ucontext_offsets)


class How(IntEnum):
    """A cell of a row is `argument << HOW_BITS | how`. An expression's argument is its number."""

    SAME = 0
    UNDEFINED = 1
    OFFSET = 2
    VAL_OFFSET = 3
    REGISTER = 4
    EXPRESSION = 5
    VAL_EXPRESSION = 6


class Row(NamedTuple):
    cfa: int
    cfa_offset: int
    ra: int
    fp: int
    base: int
    sp: int


def translate(row: Row, expressions: list[bytes]) -> Rule:
    if row.ra == How.UNDEFINED:
        return ROOT
    argument, how = divmod(row.cfa, 1 << HOW_BITS)
    kind, cfa = RuleKind.CFA, None
    if how == How.REGISTER and argument in ABI.dwarf.general:
        cfa = Value(argument, row.cfa_offset)
    elif how == How.VAL_EXPRESSION:
        idiom = machine_code().cfa_idiom(expressions[argument])
        if idiom and idiom.kind == RuleKind.PLT:
            return idiom
        # An offset that was set meanwhile is ignored, as in gdb. OCaml's runtime relies on it.
        cfa = reduce(expressions[argument])
        if idiom and not row.sp:
            kind, cfa = RuleKind(idiom.kind), Value(*idiom[1:5])
    ra, fp, base, sp = (_value(cell, expressions) for cell in row[2:])
    if cfa is None or ra is None:
        return UNSUPPORTED
    if (cfa, ra) == _IN_UCONTEXT:
        return SIGNAL
    if row.sp != How.SAME and sp not in (Value(CFA), cfa):
        # The unwinder takes the CFA for the caller's sp. In longjmp and setcontext they differ.
        ra, fp, base, cfa = (_without_cfa(value, cfa) for value in (ra, fp, base, sp))
    ra_place = _place(ra, cfa)
    if cfa is None or ra_place[0] == Saved.UNKNOWN:
        return UNSUPPORTED
    fp_place = (Saved.SAME, 0) if row.fp == How.SAME else _place(fp, cfa)
    base_place = (Saved.SAME, 0) if row.base == How.SAME else _place(base, cfa)
    return Rule(kind, *cfa, *ra_place, *fp_place, *base_place)


def _value(cell: int, expressions: list[bytes]) -> Value | None:
    """The caller's value of a register."""
    argument, how = divmod(cell, 1 << HOW_BITS)
    if how in (How.OFFSET, How.VAL_OFFSET):
        return Value(CFA, argument, derefs=int(how == How.OFFSET))
    if how == How.REGISTER and argument in ABI.dwarf.general:
        return Value(argument)
    if how in (How.EXPRESSION, How.VAL_EXPRESSION):
        value = reduce(expressions[argument], Value(CFA))
        return value.loaded() if value and how == How.EXPRESSION else value
    return None


def _without_cfa(value: Value | None, cfa: Value | None) -> Value | None:
    if value is None or value.register != CFA:
        return value
    result = cfa and cfa.plus(value.offset)
    for _ in range(value.derefs):
        result = result and result.loaded()
    return result and result.plus(value.addend)


def _place(value: Value | None, cfa: Value | None) -> tuple[int, int]:
    if value and value == Value(CFA, value.offset, 1):
        return Saved.AT_CFA, value.offset
    value = _without_cfa(value, cfa)
    if value is None or value.derefs > 1 or value.addend:
        return Saved.UNKNOWN, 0
    return (Saved.AT_REGISTER if value.derefs else Saved.IN_REGISTER) + value.register, value.offset
