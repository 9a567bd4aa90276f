"""Expressions on a runtime's registers and memory, which gc_values.h computes at a probe."""

import zlib
from dataclasses import dataclass

import numpy as np

from ebpfprof.arch import ABI

ABSENT_WORD = np.uint64(1 << 63)
"""An event holds this word in place of an absent value."""

Instruction = tuple[str, int | str]
"""An `enum gc_operation` in lower case, and its operand."""


@dataclass(frozen=True)
class Value:
    """64 bits, or absent. Whatever is computed from an absent value is absent."""

    code: tuple[Instruction, ...]

    def load(self, offset: "Operand" = 0, size: int = 8) -> "Value":
        """The unsigned number at this address. Absent if it cannot be read."""
        address = self if offset == 0 else self + offset
        return Value((*address.code, ("load", size)))

    def when(self, condition: "Operand") -> "Value":
        return self._with("when", condition)

    def otherwise(self, other: "Operand") -> "Value":
        return self._with("otherwise", other)

    def equals(self, other: "Operand") -> "Value":
        return self._with("equal", other)

    def differs(self, other: "Operand") -> "Value":
        return self.equals(other).equals(0)

    def from_double(self) -> "Value":
        """The whole part of an IEEE double from 0 to 2**53."""
        return (self & 2**52 - 1 | 2**52) >> constant(1075) - (self >> 52)

    def __add__(self, other: "Operand") -> "Value":
        return self._with("add", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self._with("subtract", other)

    def __mul__(self, other: "Operand") -> "Value":
        return self._with("multiply", other)

    def __floordiv__(self, other: "Operand") -> "Value":
        return self._with("divide", other)

    def __and__(self, other: "Operand") -> "Value":
        return self._with("and", other)

    def __or__(self, other: "Operand") -> "Value":
        return self._with("or", other)

    def __lshift__(self, other: "Operand") -> "Value":
        return self._with("left", other)

    def __rshift__(self, other: "Operand") -> "Value":
        return self._with("right", other)

    def __lt__(self, other: "Operand") -> "Value":
        """Compares as signed numbers."""
        return self._with("less", other)

    def __gt__(self, other: "Operand") -> "Value":
        return constant(other) < self

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only at the probe: use when, otherwise, & and |")

    def _with(self, operation: str, other: "Operand") -> "Value":
        return Value((*self.code, *constant(other).code, (operation, 0)))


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
    """What `Remember` last stored in this process. Absent if a call may have been missed since."""
    return Value((*constant(key).code, ("recall", memory_slot(name))))


def memory_slot(name: str) -> int:
    return zlib.crc32(name.encode())


ABSENT = constant(int(ABSENT_WORD))
RESULT = register(ABI.result)
THREAD_POINTER = Value((("thread_pointer", 0),))
