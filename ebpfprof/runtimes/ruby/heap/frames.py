"""Threads, their frames, and the local variables in frames and closures. See vm_core.h."""

from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64, ranges
from ebpfprof.runtimes.ruby.heap.layout import IMEMO_SHIFT, KIND_MASK, Imemo, Kind
from ebpfprof.runtimes.ruby.heap.machine import Machine
from ebpfprof.runtimes.ruby.heap.reading import NOTHING, Reader, low_half
from ebpfprof.worker.snapshot.spans import Spans

SELF = -1
"""The place of a frame's receiver among its locals."""
_ENV_IS_LOCAL, _ENV_HAS_ESCAPED, _FRAME_OF_C = 0x2, 0x4, 0x80
_ENV_HEADER_WORDS = 2
_ISEQ_BODY, _BODY_BASE_LABEL = 16, 72
_LAST_CAPTURING_BLOCK = 1
_VM_MAIN_THREAD, _THREAD_VM = 40, 4
_MOST_THREADS = 1 << 14
_MOST_FRAMES = 256
_MOST_LOCALS = 1 << 12
_DEEPEST_BLOCK = 16


class Locals(NamedTuple):
    code: I64
    """The instruction sequence that has the variable."""
    places: I64
    """In its table of locals."""
    values: I64


def block_parts(reader: Reader, blocks: I64) -> tuple[I64, I64]:
    """The `self` and the environment object of each rb_block, or zeros."""
    receivers, pointers, _, kinds = reader.structs(blocks, 4).T
    captures = low_half(kinds) <= _LAST_CAPTURING_BLOCK
    return receivers * captures, _environments(reader, pointers * captures)


def outer_environments(reader: Reader, pointers: I64) -> I64:
    """The objects with the variables of the blocks or the method around each block, or zeros."""
    outer, flags = reader.structs(pointers - 8, 2).T
    return _environments(reader, np.where(flags & _ENV_IS_LOCAL, 0, outer & ~3))


def _environments(reader: Reader, pointers: I64) -> I64:
    flags, objects = reader.structs(pointers, 2).T
    return np.where(flags & _ENV_HAS_ESCAPED, objects, 0)


def locals_in(machine: Machine, code: I64, pointers: I64) -> tuple[I64, Locals]:
    """The variables at these environment pointers, each with its pointer's index."""
    flags, _, bodies = machine.reader.structs(code, 3).T
    is_code = flags & (0xF << IMEMO_SHIFT | KIND_MASK) == Imemo.ISEQ << IMEMO_SHIFT | Kind.IMEMO
    counts = low_half(machine.memory.gather(bodies + 8 * machine.layout.local_count))
    counts = np.where(is_code & (counts <= _MOST_LOCALS), counts, 0)
    starts = pointers - 8 * (counts + _ENV_HEADER_WORDS)
    which, places, values = machine.reader.values(starts, counts)
    return which, Locals(code[which], places, values)


def captured_locals(machine: Machine, environments: I64) -> tuple[I64, Locals]:
    """Of environment objects and those around them, the outermost first. Each has the index of the
    environment that it was reached from."""
    found, sources = [(NOTHING, NOTHING, NOTHING)], np.arange(len(environments))
    for _ in range(_DEEPEST_BLOCK):
        if not (own := machine.pages.are_slots(environments)).any():
            break
        _, code, pointers = machine.reader.structs(environments[own], 3).T
        found.insert(0, (sources := sources[own], code, pointers))
        environments = outer_environments(machine.reader, pointers)
    sources, code, pointers = map(np.concatenate, zip(*found, strict=True))
    which, variables = locals_in(machine, code, pointers)
    return sources[which], variables


def local_name(machine: Machine, code: int, place: int) -> str | None:
    memory = machine.memory
    table = memory.word(memory.word(code + _ISEQ_BODY) + 8 * machine.layout.local_table)
    return machine.symbols.name(memory.word(table + 8 * place))


def code_name(machine: Machine, code: int) -> str:
    """A block goes by the method that it is in."""
    label = machine.memory.word(machine.memory.word(code + _ISEQ_BODY) + _BODY_BASE_LABEL)
    name = machine.symbols.text(label) or "<unknown>"
    return name if name.startswith("<") else f"{name}()"


class Threads:
    """The living threads of the main Ractor, each with the fiber that it runs."""

    def __init__(self, machine: Machine) -> None:
        self._machine, memory = machine, machine.memory
        ring, node = dict[int, None](), memory.word(machine.vm + _VM_MAIN_THREAD)
        while node and node not in ring and len(ring) < _MOST_THREADS:
            ring[node] = None
            node = memory.word(node)
        nodes = np.array(list(ring), np.int64)
        words = machine.reader.structs(nodes, machine.layout.thread_context + 1)
        own = words[:, _THREAD_VM] == machine.vm
        self.structures = np.append(nodes[own], words[own, machine.layout.thread_context])
        """The threads' and their fibers'."""
        contexts = machine.reader.structs(words[own, machine.layout.thread_context], 8)
        stacks, lengths, frames = contexts[:, :3].T
        ends = stacks + 8 * lengths
        sane = (stacks > 0) & (stacks < frames) & (frames <= ends) & (lengths < 1 << 28)
        self.stacks, self._frames, self._ends = stacks[sane], frames[sane], ends[sane]
        """Values grow up from a stack's start, and frames down from its end."""
        self._tops = np.clip(memory.gather(self._frames + 8), self.stacks, self._frames)
        self.fiber_locals = contexts[:, 7]
        """The tables behind `Thread.current[]`."""

    def unused_stacks(self) -> Spans:
        return Spans(self._tops, self._frames)

    def stack_words(self) -> I64:
        starts, ends = np.append(self.stacks, self._frames), np.append(self._tops, self._ends)
        return self._machine.reader.rows(starts, (ends - starts) // 8, 1)[1]

    def locals(self) -> tuple[I64, Locals]:
        """Of all frames, with those that their blocks capture. Each has its frame's depth."""
        machine, width = self._machine, self._machine.layout.frame_words
        counts = np.minimum((self._ends - self._frames) // (8 * width), _MOST_FRAMES)
        depths = ranges(np.ones_like(counts), counts)
        addresses = self._ends.repeat(counts) - 8 * width * depths
        _, _, code, receivers, pointers = machine.reader.structs(addresses, 5).T
        own = (code != 0) & (machine.memory.gather(pointers) & _FRAME_OF_C == 0)
        code, pointers, depths = code[own], pointers[own], depths[own]
        frames, inner = locals_in(machine, code, pointers)
        selves = Locals(code, np.full(len(code), SELF), receivers[own])
        captured = captured_locals(machine, outer_environments(machine.reader, pointers))
        return (
            np.concatenate([depths[captured[0]], depths[frames], depths]),
            Locals(*map(np.concatenate, zip(captured[1], inner, selves, strict=True))),
        )
