"""What stays the same while a Go program runs. Its runtime's layouts come from its descriptors."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.common.symbols import Symbol
from ebpfprof.runtimes.go import version_in
from ebpfprof.runtimes.go.heap import types
from ebpfprof.runtimes.go.heap.types import Descriptors, Kind, Type
from ebpfprof.runtimes.go.worker.functions import GoFunctions
from ebpfprof.worker.snapshot.heap import Unreadable
from ebpfprof.worker.snapshot.memory import Memory
from ebpfprof.worker.snapshot.spans import Spans
from ebpfprof.worker.snapshot.target import Module

OLDEST, NEWEST = 18, 26
_FIRST_WITH_COVERAGE = 20
"""It put two words before `types` in `moduledata`."""
_STRUCTURES = (
    *("runtime.moduledata", "runtime.mspan", "runtime.special", "runtime.g", "runtime.sudog"),
    *("runtime.p", "runtime.hchan", "runtime.hmap", "maps.Map", "maps.table"),
)
_MOST_TYPE_BYTES = 1 << 29
_MOST_REMEMBERED = 1 << 15


class Program:
    def __init__(self, memory: Memory, module: Module) -> None:
        self.binary, self.bias = module.binary, module.bias
        information = module.binary.runtimes["go"].found.get(".go.buildinfo")
        self.version = version_in(information.head) if information else None
        functions = module.binary.sources.runtime_table
        if not self.version or not isinstance(functions, GoFunctions):
            raise Unreadable(f"it is older than Go 1.{OLDEST}, or hides its version")
        if not OLDEST <= (release := int(self.version.split(".")[1])) <= NEWEST:
            raise Unreadable(f"only the heaps of Go 1.{OLDEST} to 1.{NEWEST} are known")
        self.functions = functions
        anchors = functions.module.anchors[5 if release >= _FIRST_WITH_COVERAGE else 3 :]
        start, end = (self.bias + anchor for anchor in anchors[:2])
        if not 0 < end - start < _MOST_TYPE_BYTES:
            raise Unreadable("its table of types was not found")
        self.descriptors = Descriptors(memory, start, end, release)
        self.structures = dict(self._find_structures())
        self._frames: dict[int, tuple[Symbol, ...]] = {}
        if self.module_word("types") != start:
            raise Unreadable("its table of types was not found")

    @property
    def memory(self) -> Memory:
        return self.descriptors.memory

    def layout(self, structure: str, *names: str) -> np.dtype:
        """Integer fields of one of the runtime's structures. `a.b` is a field of a field."""
        found = [self._field(structure, name) for name in names]
        sizes = ["<i8" if size >= 8 else f"<u{size}" for _, size in found]
        return np.dtype({"names": names, "formats": sizes, "offsets": [at for at, _ in found]})

    def module_word(self, name: str) -> int:
        """A field of `moduledata`."""
        offset, _ = self._field("runtime.moduledata", name)
        return self.memory.word(self.bias + self.functions.module.address + offset)

    def section(self, name: str) -> tuple[int, int]:
        """Such as `bss`."""
        return self.module_word(name), self.module_word(f"e{name}")

    def function_names(self, pcs: I64) -> list[str]:
        found = self.functions.at(pcs - self.bias).tolist()
        return [self.functions.name(each) if each >= 0 else "" for each in found]

    def frames(self, returns: list[int]) -> list[tuple[Symbol, ...]]:
        """For each return address: the call, and then those that it is inlined in."""
        if len(self._frames) > _MOST_REMEMBERED:
            self._frames.clear()
        if new := [pc for pc in set(returns) if pc > self.bias and pc not in self._frames]:
            found = dict(
                self.functions.symbols(np.array(new, np.uint64) - np.uint64(self.bias + 1))
            )
            self._frames |= {pc: tuple(found.get(n, [])[::-1]) for n, pc in enumerate(new)}
        return [self._frames.get(pc, ()) for pc in returns]

    def slices(self) -> tuple[I64, I64, I64, I64]:
        """The runtime's variables that could be slices: address, array, length and capacity."""
        found = [np.zeros((4, 0), np.int64)]
        for start, end in self._zeroed & self.memory.residency.anonymous:
            for at in range(start, end, 1 << 20):
                words = self.memory.array(at, min(end - at, 1 << 20) // 8 + 2, np.int64)
                arrays, lengths, room = words[:-2], words[1:-1], words[2:]
                n = np.flatnonzero((lengths > 0) & (lengths <= room) & (room < 1 << 28))
                n = n[(arrays[n] > 1 << 16) & (arrays[n] % 8 == 0)]
                found.append(np.array([at + 8 * n, arrays[n], lengths[n], room[n]]))
        addresses, arrays, lengths, room = np.hstack(found)
        return addresses, arrays, lengths, room

    @cached_property
    def _zeroed(self) -> Spans:
        return Spans.of(map(self.section, ("bss", "noptrbss")))

    def _field(self, structure: str, path: str) -> tuple[int, int]:
        offset, inside = 0, self.structures.get(structure, types.UNKNOWN)
        for name in path.split("."):
            if not (field := next((f for f in inside.fields if f.name == name), None)):
                raise Unreadable(f"its runtime has no {structure}.{path}")
            offset, inside = offset + field.offset, field.type
        return offset, inside.size

    def _find_structures(self) -> Iterator[tuple[str, Type]]:
        """Names come first in the section, and a descriptor has the offset of its name."""
        start, end = self.descriptors.start, self.descriptors.end
        wanted = {bytes([len(name) + 1]) + b"*" + name.encode() for name in _STRUCTURES}
        offsets: list[int] = []
        for at in range(start, end, 1 << 20):
            data = self.memory.read(at, (1 << 20) + 64)
            offsets += [at - start + n - 1 for name in wanted if (n := data.find(name)) > 0]
            words = np.frombuffer(data, "<i4")[types.NAME_OFFSET // 4 :: 2]
            for n in np.flatnonzero(np.isin(words, offsets))[:256].tolist():
                if data[8 * n + types.KIND_OFFSET] & types.KIND_MASK == Kind.STRUCT:
                    found = self.descriptors.at(at + 8 * n)
                    if found.name in _STRUCTURES and not found.own:
                        yield found.name, found
