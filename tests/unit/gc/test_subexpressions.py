"""Instructions that share their repeated values, against a plain reading of the originals."""

import random

from ebpfprof.capture.collectors.gc.subexpressions import reuse_subexpressions
from ebpfprof.capture.runtimes.gc import events
from ebpfprof.capture.runtimes.gc.values import argument, recall


def run(code):
    """What it sets, as formulas."""
    stack, saved, memory, results = [], {}, {}, []
    for operation, operand in code:
        if operation == "save":
            saved[operand] = stack[-1]
        elif operation == "local":
            stack.append(saved[operand])
        elif operation == "set":
            results.append(stack.pop())
        elif operation == "remember":
            key = stack.pop()
            memory[operand, key] = stack.pop()
        elif operation == "recall":
            stack.append(memory.get((operand, stack.pop())))
        else:
            taken = {"constant": 0, "argument": 0, "load": 1}.get(operation, 2)
            stack.append((operation, operand, *(stack.pop() for _ in range(taken))))
    assert not stack
    return results


def test_results_are_the_same_through_stores_and_beyond_the_last_local():
    for seed in range(30):
        chance, code = random.Random(seed), []
        values = [argument(0), argument(1), recall("a"), recall("b", argument(0))]
        for _ in range(100):
            left, right = chance.choices([v for v in values if len(v.code) < 12], k=2)
            values.append(chance.choice([left.load(8), left + right, left.when(right)]))
            stores = events.remember("a", left), events.remember("b", right, argument(0))
            code += chance.choice([*[events.heap(values[-1], values[-2])] * 6, *stores])
        assert run(reuse_subexpressions(code, 32)) == run(code)


def test_memory_is_read_once():
    size = argument(0).load(8).load(16)
    code = reuse_subexpressions(events.heap(size * size, live=size), 32)
    assert code.count(("load", 8)) == 2
