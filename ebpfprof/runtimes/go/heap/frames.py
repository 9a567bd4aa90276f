"""Finds the outermost frames of a goroutine, which are the ones that last."""

from typing import NamedTuple

import numpy as np

from ebpfprof.runtimes.go.heap.goroutines import Goroutines
from ebpfprof.runtimes.go.heap.program import Program
from ebpfprof.runtimes.go.heap.types import is_own, package_of

_MOST_FRAMES = 3
_MOST_STEPS = 64
_MOST_BYTES = 1 << 16
_MOST_RETURNS = 256


class Frame(NamedTuple):
    function: str
    pc: int
    start: int
    end: int
    """Its canonical address, which lies just above the address that it returns to."""


def outer_frames(program: Program, goroutines: Goroutines, number: int) -> list[Frame]:
    """Of the program's own functions, outermost first."""
    pc, sp, top = (int(c[number]) for c in (goroutines.pcs, goroutines.pointers, goroutines.highs))
    frames = (pc and _unwind(program, pc, sp, top)) or _from_top(program, sp, top)
    return [frame for frame in frames if is_own(package_of(frame.function))][:_MOST_FRAMES]


def _frame(program: Program, pc: int, sp: int) -> Frame | None:
    functions, address = program.functions, pc - program.bias
    function = int(functions.at(np.array(address)))
    if function < 0 or (depth := functions.stack_depth(function, address)) < 0:
        return None
    return Frame(functions.name(function), pc, sp, sp + depth + 8)


def _unwind(program: Program, pc: int, sp: int, top: int) -> list[Frame]:
    """Nothing, unless it reaches the top: the goroutine may have woken up."""
    frames: list[Frame] = []
    while len(frames) < _MOST_STEPS and sp <= top and (frame := _frame(program, pc, sp)):
        if frame.function == "runtime.goexit":
            return frames[::-1]
        frames.append(frame)
        pc, sp = program.memory.word(frame.end - 8), frame.end
    return []


def _from_top(program: Program, low: int, top: int) -> list[Frame]:
    """Without a stack pointer: the return addresses whose frames fit together, for as long as those
    that earlier calls have left make no doubt."""
    low = max(low, top - _MOST_BYTES)
    words = program.memory.array(low, (top - low) // 8, np.int64)
    returns = np.flatnonzero(program.functions.at(words - program.bias) >= 0)[-_MOST_RETURNS:]
    found = [_frame(program, int(words[n]), low + 8 * n + 8) for n in returns.tolist()]
    frames = [frame for frame in found if frame]
    chain = [frame for frame in frames if frame.function == "runtime.goexit"][-1:]
    while chain and len(chain) < _MOST_STEPS:
        callees = [frame for frame in frames if frame.end == chain[-1].start]
        callees = [frame for frame in callees if frame.function == "main.main"] or callees
        if len({frame.function for frame in callees}) != 1:
            break
        # The one whose frame is complete.
        chain.append(callees[0])
    return chain
