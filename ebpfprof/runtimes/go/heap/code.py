"""What a program's machine code tells: where each type is allocated, and who uses a variable."""

from functools import cached_property

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.common.symbols import Symbol
from ebpfprof.runtimes.go.heap.program import Program
from ebpfprof.runtimes.go.heap.types import UNKNOWN, Kind, Type
from ebpfprof.runtimes.go.worker import GoHooks, References
from ebpfprof.worker.hooks import all_hooks

_ALLOCATORS = ("runtime.newobject", "runtime.convT", "runtime.convTnoptr")
_ARRAY_ALLOCATORS = ("runtime.makeslice", "runtime.makeslicecopy", "runtime.growslice")
_CLOSURE_DISTANCE = 128
"""How far after its allocation a closure is given its function."""
_MOST_SITES = 64


class Code:
    """All addresses are the process's."""

    def __init__(self, program: Program) -> None:
        self._program = program
        nothing = References(np.zeros(0, np.int64), np.zeros(0, np.int64))
        self._allocations = self._operands = nothing
        self.array_types = nothing.targets
        """Descriptors, and other addresses, that are named just before an array is allocated."""
        hooks, functions, bias = all_hooks()["go"], program.functions, program.bias
        if isinstance(hooks, GoHooks) and (
            found := hooks.references(program.binary.elf, functions)
        ):
            operands, calls, arguments = found

            def calls_of(names: tuple[str, ...]) -> I64:
                known = (function for name in names if (function := functions.find(name)))
                return np.flatnonzero(np.isin(calls.targets, functions.starts[list(known)]))

            own = calls_of(_ALLOCATORS)
            self._allocations = References(calls.places[own] + bias, arguments[own] + bias)
            next_calls = calls.places.searchsorted(operands.places, "right")
            arguments = operands.targets[np.isin(next_calls, calls_of(_ARRAY_ALLOCATORS))]
            self.array_types = np.unique(arguments) + bias
            targets, descriptors = operands.targets + bias, program.descriptors
            rest = np.flatnonzero((targets < descriptors.start) | (targets >= descriptors.end))
            rest = rest[targets[rest].argsort(kind="stable")]
            self._operands = References(operands.places[rest] + bias, targets[rest])

    @cached_property
    def allocated_types(self) -> I64:
        return np.unique(self._allocations.targets)

    def allocated_in(self, pc: int) -> list[int]:
        """The descriptors of what the function at this address allocates."""
        functions, bias = self._program.functions, self._program.bias
        (function,) = functions.at(np.array([pc - bias]))
        extent = functions.starts[function] + bias, functions.ends[function] + bias
        own = slice(*self._allocations.places.searchsorted(extent))
        return list(self._allocations.targets[own].tolist())

    def only_site(self, allocated: Type) -> tuple[Symbol, ...]:
        """The line that allocates a type, if there is only one. It may have been inlined often."""
        # The code names no descriptor to box a simple value, or to make a generic one.
        simple = allocated.kind != Kind.STRUCT or allocated.size <= 8 or len(allocated.fields) < 2
        if simple or "[" in allocated.name.partition(" ")[0]:
            return ()
        returns = self._allocations.places[self._allocations.targets == allocated.descriptor]
        if not allocated.descriptor or not 0 < len(returns) <= _MOST_SITES:
            return ()
        chains = self._program.frames(returns.tolist())
        same = [len(set(frames)) == 1 for frames in zip(*chains, strict=False)]
        return chains[0][: [*same, False].index(False)]

    def users(self, address: int) -> I64:
        """The first few instructions that name a variable or a function."""
        own = slice(*self._operands.targets.searchsorted([address, address + 1]))
        return self._operands.places[own][:_MOST_SITES]

    @property
    def used(self) -> I64:
        """The addresses that instructions name, in order."""
        return self._operands.targets

    def closure(self, entry: int) -> Type:
        """The structure that holds the variables which a function has captured."""
        for place in self.users(entry).tolist():
            last = int(self._allocations.places.searchsorted(place, "right")) - 1
            if last >= 0 and place - self._allocations.places[last] < _CLOSURE_DISTANCE:
                found = self._program.descriptors.at(int(self._allocations.targets[last]))
                if found.kind == Kind.STRUCT and found.name.startswith("struct { F uintptr"):
                    return found
        return UNKNOWN
