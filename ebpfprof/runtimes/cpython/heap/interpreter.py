"""The main interpreter of a process, with the readers of its structures."""

import numpy as np

from ebpfprof.common.arrays import I64, Bools
from ebpfprof.runtimes.cpython.heap.containers import Containers
from ebpfprof.runtimes.cpython.heap.layout import layout_of
from ebpfprof.runtimes.cpython.heap.names import Names
from ebpfprof.runtimes.cpython.heap.types import Types
from ebpfprof.runtimes.cpython.heap.words import NOTHING
from ebpfprof.worker.snapshot.heap import Unreadable
from ebpfprof.worker.snapshot.target import Module, Target

GENERATIONS, GENERATION_BYTES = 4, 24
"""With the permanent one."""
_FIRST_GENERATION = 24


class Interpreter:
    def __init__(self, target: Target, module: Module) -> None:
        self.target, self.module, self.memory = target, module, target.memory
        self.layout = layout = layout_of(module)
        self.minor, self.at = layout.minor, layout.at
        # The pointer to the main interpreter follows that to the newest.
        newest, self.state = self.memory.unpack(
            "<2q", layout.runtime + self.at["first_interpreter"]
        )
        self.modules = self.memory.word(self.state + self.at["modules"])
        if not self.state or not self.modules:
            raise Unreadable("the interpreter is not running")
        if newest != self.state:
            target.problems.append("Only the main one of CPython's interpreters was read in full.")
        self.generations = self.state + self.at["gc"] + _FIRST_GENERATION
        self.types = Types(self.memory, layout, target.kept.get(Types, NOTHING))
        self.containers = Containers(self.memory, layout)
        self.names = Names(self.memory, layout, target.kept.setdefault(Names, {}))

    def is_count(self, words: I64) -> Bools:
        """Whether each could be the first word of a living object."""
        if self.minor >= 14:
            words = words & (1 << 48) - 1  # The rest are flags.
        flags: Bools = (words - 1).view(np.uint64) < 1 << 32
        # An executable that is not position-independent has None and the like at low addresses.
        return flags & ~self.is_static(words) if self.module.spans.starts[0] < 1 << 32 else flags

    def is_static(self, addresses: I64) -> Bools:
        spans = self.module.spans
        flags: Bools = (addresses >= spans.starts[0]) & (addresses < spans.ends[-1])
        return flags
