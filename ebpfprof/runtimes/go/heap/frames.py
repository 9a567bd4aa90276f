"""The frames on goroutines' stacks, and which of their words the collector takes for pointers."""

import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64, Bools
from ebpfprof.runtimes.go.heap.goroutines import Goroutines
from ebpfprof.runtimes.go.heap.graph import pointing_into, read_pieces
from ebpfprof.runtimes.go.heap.program import Program
from ebpfprof.runtimes.go.heap.types import is_own, package_of
from ebpfprof.worker.snapshot.spans import Spans

_MOST_FRAMES = 3
_MOST_STEPS = 64
_MOST_BYTES = 1 << 16
_MOST_RETURNS = 256
_MOST_REMEMBERED = 1 << 14
_MOST_WORDS = 1 << 13
_MOST_OBJECTS = 1024
_TOP = "runtime.goexit"
_WITHOUT_MAPS = (
    *("runtime.asyncPreempt", "runtime.sigpanic", "runtime.cgocallback"),
    *("reflect.makeFuncStub", "reflect.methodValueCall"),
)
# From internal/abi/symtab.go.
_MAP_INDEXES = 1
_ARGUMENTS, _LOCALS, _OBJECTS = 0, 1, 2


class Call(NamedTuple):
    """A function, as it is when it waits for a call to return."""

    function: str
    size: int
    """Of its frame, with the address that it returns to."""
    live: I64 | None
    """The words that may hold pointers, counted from the stack pointer. None if that is unknown."""


class Frame(NamedTuple):
    call: Call
    pc: int
    start: int

    @property
    def end(self) -> int:
        """Its canonical address, which lies just above the address that it returns to."""
        return self.start + self.call.size


class Frames:
    def __init__(self, program: Program) -> None:
        self._program, self._data = program, program.module_word("gofunc")
        self._call = lru_cache(_MOST_REMEMBERED)(self._read_call)

    def outermost(self, goroutines: Goroutines, number: int) -> list[Frame]:
        """A few of the program's own functions, outermost first. They are the ones that last."""
        columns = goroutines.pcs, goroutines.pointers, goroutines.highs
        pc, sp, top = (int(each[number]) for each in columns)
        frames = self._unwind(pc, sp, top) or self._from_top(sp, top)
        return [each for each in frames if is_own(package_of(each.call.function))][:_MOST_FRAMES]

    def pointers(self, goroutines: Goroutines, into: Spans) -> Iterator[tuple[I64, I64]]:
        """Batches of goroutines, and of the pointers on their stacks that point into a heap."""
        sps, tops = goroutines.pointers, goroutines.highs
        for start, words in read_pieces(self._program.memory, Spans(sps, tops)):
            found = pointing_into(words, into)
            owners = np.maximum(sps.searchsorted(start + 8 * found, "right") - 1, 0)
            own = start + 8 * found < tops[owners]
            found, owners = found[own], owners[own]
            whole = np.unique(
                owners[(sps[owners] >= start) & (tops[owners] <= start + words.nbytes)]
            )
            bottoms, ends = ((each[whole] - start) // 8 for each in (sps, tops))
            live, unwound = self._live(words, goroutines.pcs[whole], bottoms, ends)
            kept = live[found] | ~np.isin(owners, whole[unwound])
            yield owners[kept], words[found[kept]]

    def _live(self, words: I64, pcs: I64, sps: I64, tops: I64) -> tuple[Bools, Bools]:
        """Unwinds stacks side by side. Returns the live words, and which reached the top."""
        live, unwound = (
            np.zeros(len(words) + 2 * _MOST_WORDS, np.bool_),
            np.zeros(len(pcs), np.bool_),
        )
        going = np.arange(len(pcs))
        for _ in range(_MOST_STEPS):
            sizes = np.zeros(len(going), np.int64)
            for pc in set(pcs.tolist()):
                if (call := self._call(pc)) and call.function == _TOP:
                    unwound[going[pcs == pc]] = True
                elif call and call.live is not None:
                    sizes[same := pcs == pc] = call.size // 8
                    live[sps[same, None] + call.live] = True
            more = (sizes > 0) & (sps + sizes < tops[going])
            if not more.any():
                break
            going, sps = going[more], (sps + sizes)[more]
            pcs = words[sps - 1]
        return live, unwound

    def _unwind(self, pc: int, sp: int, top: int) -> list[Frame]:
        """Nothing, unless it reaches the top: the goroutine may have woken up."""
        frames: list[Frame] = []
        while len(frames) < _MOST_STEPS and sp <= top and (call := self._call(pc)):
            if call.function == _TOP:
                return frames[::-1]
            frames.append(Frame(call, pc, sp))
            pc, sp = self._program.memory.word(frames[-1].end - 8), frames[-1].end
        return []

    def _from_top(self, low: int, top: int) -> list[Frame]:
        """Without a stack pointer: the return addresses whose frames fit together. It stops where
        those that earlier calls have left would fit too."""
        program, low = self._program, max(low, top - _MOST_BYTES)
        words = program.memory.array(low, (top - low) // 8, np.int64)
        returns = np.flatnonzero(program.functions.at(words - program.bias) >= 0)[-_MOST_RETURNS:]
        places = zip(returns.tolist(), words[returns].tolist(), strict=True)
        frames = [Frame(call, pc, low + 8 * n + 8) for n, pc in places if (call := self._call(pc))]
        chain = [each for each in frames if each.call.function == _TOP][-1:]
        while chain and len(chain) < _MOST_STEPS:
            callees = [each for each in frames if each.end == chain[-1].start]
            callees = [each for each in callees if each.call.function == "main.main"] or callees
            if len({each.call.function for each in callees}) != 1:
                break
            chain.append(callees[0])
        return chain

    def _read_call(self, pc: int) -> Call | None:
        functions, address = self._program.functions, pc - self._program.bias
        function = int(functions.at(np.array(address))) if pc > 0 else -1
        if function < 0 or (depth := functions.stack_depth(function, address)) < 0:
            return None
        name, index = functions.name(function), functions.value(function, _MAP_INDEXES, address - 1)
        # The index is -1 from the entry on, until a call needs another map than the first.
        known = depth < 8 * _MOST_WORDS and name not in _WITHOUT_MAPS
        return Call(
            name, depth + 8, self._read_maps(function, max(index, 0), depth // 8) if known else None
        )

    def _read_maps(self, function: int, index: int, depth: int) -> I64 | None:
        """The locals end at the saved frame pointer. The arguments follow the return address."""
        memory, found = self._program.memory, []
        offsets = (
            self._program.functions.datum(function, n) for n in (_ARGUMENTS, _LOCALS, _OBJECTS)
        )
        arguments, variables, objects = (
            0 if each is None else self._data + each for each in offsets
        )
        for address, is_locals in ((arguments, False), (variables, True)):
            count, width = memory.unpack("<2i", address) if address else (0, -1)
            if not 0 <= width <= _MOST_WORDS or (width and index >= count):
                return None
            bitmap = memory.array(address + 8 + index * -(-width // 8), -(-width // 8))
            bits = np.flatnonzero(np.unpackbits(bitmap, bitorder="little"))
            found.append(bits + (depth - 1 - width if is_locals else depth + 1))
        live, words = np.zeros(2 * _MOST_WORDS, np.bool_), np.concatenate(found)
        live[words[(words >= 0) & (words < len(live))]] = True
        if not 0 <= (count := memory.word(objects)) <= _MOST_OBJECTS:
            return None
        # Variables whose addresses are taken count as live.
        for offset, size in struct.iter_unpack("<2i8x", memory.read(objects + 8, 16 * count)):
            first = offset // 8 + (depth - 1 if offset < 0 else depth + 1)
            if not 0 <= first <= first + size // 8 <= len(live):
                return None
            live[first : first + size // 8] = True
        return np.flatnonzero(live)
