"""Reduces the DWARF expressions of real CFI to one form that the unwinder can evaluate."""

from typing import NamedTuple

from ebpfprof.arch import ABI
from ebpfprof.worker.elf.encoding import Cursor, Malformed

CFA = -1
"""In place of a register: the CFA, with which a register's expression starts."""
CONSTANT = -2

_DEREF, _CONST1U, _CONST8S, _CONSTU, _CONSTS, _DROP = 0x06, 0x08, 0x0F, 0x10, 0x11, 0x13
_MINUS, _PLUS, _PLUS_UCONST, _LIT0, _BREG0, _BREGX, _NOP = 0x1C, 0x22, 0x23, 0x30, 0x70, 0x92, 0x96


class Value(NamedTuple):
    """`register + offset`, dereferenced `derefs` times, `+ addend`."""

    register: int
    offset: int = 0
    derefs: int = 0
    addend: int = 0

    def plus(self, amount: int) -> "Value":
        if self.derefs:
            return self._replace(addend=self.addend + amount)
        return self._replace(offset=self.offset + amount)

    def loaded(self) -> "Value | None":
        return None if self.addend or self.derefs == 2 else self._replace(derefs=self.derefs + 1)


def reduce(expression: bytes, *stack: Value) -> Value | None:
    """The expression's result, or None if it has another form."""
    values, cursor = list(stack), Cursor(expression)
    try:
        while cursor.more():
            _step(cursor, values)
        return values[-1] if values[-1].register != CONSTANT else None
    except (Malformed, IndexError):
        return None


def _step(cursor: Cursor, stack: list[Value]) -> None:
    op = cursor.integer(1)
    if _LIT0 <= op < _LIT0 + 32:
        stack.append(Value(CONSTANT, op - _LIT0))
    elif _CONST1U <= op <= _CONST8S:
        stack.append(Value(CONSTANT, cursor.integer(1 << (op - _CONST1U) // 2, bool(op & 1))))
    elif op in (_CONSTU, _CONSTS):
        stack.append(Value(CONSTANT, cursor.leb(signed=op == _CONSTS)))
    elif _BREG0 <= op < _BREG0 + 32 or op == _BREGX:
        register = cursor.leb() if op == _BREGX else op - _BREG0
        if register not in ABI.dwarf.general:
            raise Malformed
        stack.append(Value(register, cursor.leb(signed=True)))
    elif op == _PLUS_UCONST:
        stack.append(stack.pop().plus(cursor.leb()))
    elif op in (_PLUS, _MINUS):
        right, left = stack.pop(), stack.pop()
        if op == _PLUS and left.register == CONSTANT:
            left, right = right, left
        if right.register != CONSTANT:
            raise Malformed
        stack.append(left.plus(right.offset if op == _PLUS else -right.offset))
    elif op == _DEREF:
        loaded = stack.pop().loaded()
        if loaded is None or loaded.register == CONSTANT:
            raise Malformed
        stack.append(loaded)
    elif op == _DROP:
        stack.pop()
    elif op != _NOP:
        raise Malformed
