"""Expressions on a runtime's registers and memory, which gc_values.h computes at a probe."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ebpfprof.arch import ABI

ABSENT_WORD = np.uint64(1 << 63)
"""An event holds this word in place of an absent value."""

Instruction = tuple[str, int | str]
"""An `enum gc_operation` in lower case, and its operand."""


def _operator(name: str) -> Callable[["Value", "Operand"], "Value"]:
    return lambda left, right: Value((*left.code, *constant(right).code, (name, 0)))


@dataclass(frozen=True)
class Value:
    """64 bits, or absent. Whatever is computed from an absent value is absent."""

    code: tuple[Instruction, ...]

    when = _operator("when")
    """This value if the other is true, or else absent."""
    otherwise = _operator("otherwise")
    """This value, or the other if this one is absent."""
    equals = _operator("equal")
    __add__, __sub__ = _operator("add"), _operator("subtract")
    __mul__ = _operator("multiply")
    __and__, __or__ = _operator("and"), _operator("or")
    __lshift__, __rshift__ = _operator("left"), _operator("right")
    __lt__ = _operator("less")
    """Compares as signed numbers."""

    def load(self, offset: "Operand" = 0, size: int = 8) -> "Value":
        """The unsigned number at this address. Absent if it cannot be read."""
        address = self if offset == 0 else self + offset
        return Value((*address.code, ("load", size)))

    def differs(self, other: "Operand") -> "Value":
        return self.equals(other).equals(0)

    def from_double(self) -> "Value":
        """The whole part of an IEEE double from 0 to 2**53."""
        return (self & 2**52 - 1 | 2**52) >> constant(1075) - (self >> 52)

    def __gt__(self, other: "Operand") -> "Value":
        return constant(other) < self

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only at the probe: use when, otherwise, & and |")


Operand = Value | int


def constant(operand: Operand) -> Value:
    return operand if isinstance(operand, Value) else Value((("constant", operand % 2**64),))


def enumerator(enum: str, member: str) -> Value:
    """A member of an enum in the BPF code. Its number is read from BTF when the probe is placed."""
    return Value((("constant", f"{enum}.{member}"),))


def argument(number: int) -> Value:
    """An argument of the probed function or USDT marker, counted from 0."""
    return Value((("argument", number),))


def register(name: str) -> Value:
    return Value((("register", name),))


def symbol(elf_address: int) -> Value:
    """The address in the process of something in the probed binary."""
    return Value((("symbol", elf_address),))


def recall(name: str, key: Operand = 0) -> Value:
    """What `remember` last stored in this process. Absent if a call may have been missed since."""
    return Value((*constant(key).code, ("recall", memory_slot(name))))


def memory_slot(name: str) -> int:
    return zlib.crc32(name.encode())


ABSENT = constant(int(ABSENT_WORD))
RESULT = register(ABI.result)
THREAD_POINTER = Value((("thread_pointer", 0),))
