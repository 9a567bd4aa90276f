"""A JVM's version, collector and ways to pack pointers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ebpfprof.common.arrays import I64, Bools
from ebpfprof.runtimes.hotspot import VARIABLE_PREFIX
from ebpfprof.runtimes.hotspot.tables import VmTables
from ebpfprof.worker.snapshot.heap import Unreadable
from ebpfprof.worker.snapshot.target import Module, Target

_VERSIONS = range(17, 26)
_COLLECTORS = ("G1", "Parallel", "Serial")
_REFUSED = {"Z": "ZGC", "Shenandoah": "Shenandoah", "Epsilon": "Epsilon"}
_LARGEST_HEAP = 1 << 44


class Vm:
    def __init__(self, target: Target, module: Module) -> None:
        self.target, self.module, self.memory = target, module, target.memory
        if Vm not in target.kept:
            target.kept[Vm] = _read_tables(target, module)
        self.tables: VmTables = target.kept[Vm][0]
        self.constants: dict[str, int] = target.kept[Vm][1]
        self._flags: dict[str, int] = target.kept[Vm][2]
        self.tables.read = self.memory.read
        self.field, self.member = self.tables.field, self.tables.member

        self.version = self.member(0, "Abstract_VM_Version._vm_major_version", size=4)
        if self.version not in _VERSIONS:
            raise Unreadable(f"it is Java {self.version}, and only 17 to 25 are known")
        self.collector = self._collector()
        if not self.flag("UseCompressedClassPointers"):
            raise Unreadable("it runs with -XX:-UseCompressedClassPointers")
        self.compact_headers = bool(self.flag("UseCompactObjectHeaders"))
        self.alignment = self.flag("ObjectAlignmentInBytes", 4)
        self.compressed_oops = bool(self.flag("UseCompressedOops"))
        self.oop = np.dtype(np.uint32 if self.compressed_oops else np.int64)
        self._oop_base, self._oop_shift = self._packing("CompressedOops", "_narrow_oop")
        self.class_base, self.class_shift = self._packing(
            "CompressedKlassPointers", "_narrow_klass"
        )

        self.heap = self.member(0, "Universe._collectedHeap")
        reserved = self.heap + self.field("CollectedHeap._reserved")
        self.start = self.member(reserved, "MemRegion._start")
        self.end = self.start + 8 * self.member(reserved, "MemRegion._word_size")
        if not 0 < self.end - self.start < _LARGEST_HEAP or self.alignment.bit_count() != 1:
            raise Unreadable("its bounds are corrupt")
        self._packed = np.uint32 if self.end - self.start <= 8 << 32 else np.int64

    def flag(self, name: str, size: int = 1) -> int:
        """0 for one that this release lacks."""
        return self.tables.number(self._flags[name], size) if name in self._flags else 0

    def record(self, members: Mapping[str, tuple[str, Any]]) -> np.dtype:
        """A dtype for some members of a C++ class, each with its field and its own dtype."""
        offsets = [self.field(field) for field, _ in members.values()]
        formats = [dtype for _, dtype in members.values()]
        return np.dtype({"names": list(members), "formats": formats, "offsets": offsets})

    def members(self, addresses: I64, field: str, dtype: Any = np.int64) -> np.ndarray:
        """The member of each C++ object, and 0 for a null pointer."""
        return self.memory.gather(np.where(addresses, addresses + self.field(field), 0), dtype)

    def decode(self, oops: np.ndarray) -> I64:
        """The addresses in fields of the heap. Null gives one that is outside the heap."""
        if oops.itemsize == 8:
            return oops
        addresses: I64 = (oops.astype(np.int64) << self._oop_shift) + self._oop_base
        return addresses

    def in_heap(self, addresses: I64) -> Bools:
        inside: Bools = (addresses >= self.start) & (addresses < self.end) & (addresses & 7 == 0)
        return inside

    def pack(self, addresses: I64) -> np.ndarray:
        """Addresses in the heap, in half the memory if the heap is small enough."""
        packed: np.ndarray = (addresses - self.start >> 3).astype(self._packed, copy=False)
        return packed

    def unpack(self, packed: np.ndarray) -> I64:
        addresses: I64 = packed.astype(np.int64)
        addresses <<= 3
        addresses += self.start
        return addresses

    def _collector(self) -> str:
        for name in _COLLECTORS:
            if self.flag(f"Use{name}GC"):
                return name
        name = next((t for n, t in _REFUSED.items() if self.flag(f"Use{n}GC")), "an unknown one")
        raise Unreadable(f"its collector is {name}, and only G1, Parallel and Serial are read")

    def _packing(self, owner: str, struct: str) -> tuple[int, int]:
        base, shift = (
            self.member(0, f"{owner}.{struct}.{name}", f"{owner}.{name}", size=size)
            for name, size in (("_base", 8), ("_shift", 1))
        )
        return base, shift


def _read_tables(target: Target, module: Module) -> tuple[VmTables, dict[str, int], dict[str, int]]:
    found = module.binary.runtimes["hotspot"].found
    symbols = {n.removeprefix(VARIABLE_PREFIX): f.address + module.bias for n, f in found.items()}
    tables = VmTables(target.memory.read, symbols)
    if not tables.started:
        raise Unreadable("it is still starting")
    return tables, tables.constants(), tables.flags()
