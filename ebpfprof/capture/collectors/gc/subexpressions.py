"""Common subexpression elimination for a point's code. The target waits while that code runs."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ebpfprof.capture.runtimes.gc.values import Instruction

_STATEMENTS = ("set", "guard", "remember")
_OPERANDS = dict.fromkeys(("load", "recall", "set", "guard", "save"), 1) | dict.fromkeys(
    ("constant", "argument", "register", "symbol", "thread_pointer", "local"), 0
)


class _Node(NamedTuple):
    instruction: Instruction
    operands: tuple["_Node", ...]
    stores: int
    """Of a recall: how often its slot had been stored to before."""


def operands_taken(operation: str) -> int:
    return _OPERANDS.get(operation, 2)


def operands_left(operation: str) -> int:
    return operation not in _STATEMENTS


def reuse_subexpressions(code: Iterable[Instruction], max_locals: int) -> list[Instruction]:
    """The same statements. The first use of a repeated value saves it in a local."""
    statements = list(_statements(code))
    uses: Counter[_Node] = Counter()
    saved: dict[_Node, int] = {}

    def count(node: _Node) -> None:
        uses[node] += 1
        for operand in node.operands if uses[node] == 1 else ():
            count(operand)

    def emit(node: _Node) -> Iterator[Instruction]:
        if node in saved:
            yield "local", saved[node]
            return
        for operand in node.operands:
            yield from emit(operand)
        yield node.instruction
        is_value = operands_left(node.instruction[0])
        if is_value and node.operands and uses[node] > 1 and len(saved) < max_locals:
            yield "save", saved.setdefault(node, len(saved))

    for statement in statements:
        count(statement)
    return [instruction for statement in statements for instruction in emit(statement)]


def _statements(code: Iterable[Instruction]) -> Iterator[_Node]:
    stack: list[_Node] = []
    stores: Counter[int | str] = Counter()
    for operation, operand in code:
        first = len(stack) - operands_taken(operation)
        version = stores[operand] if operation == "recall" else 0
        stack[first:] = [_Node((operation, operand), tuple(stack[first:]), version)]
        if operation == "remember":
            stores[operand] += 1
        if operation in _STATEMENTS:
            yield stack.pop()
