"""Names a JVM's methods, and finds its compiled code by the tables that it has for debuggers.

The tables are described in src/hotspot/share/runtime/vmStructs.hpp, the heaps in memory/heap.cpp.
"""

import os
from collections.abc import Iterator, Mapping
from functools import cache

from ebpfprof.common.symbols import Symbol
from ebpfprof.common.text import c_string
from ebpfprof.worker.elf.file import BadBinary
from ebpfprof.worker.hooks import Hooks
from ebpfprof.worker.jobs.code import CodeObject, Positions
from ebpfprof.worker.jobs.perf_map import UNKNOWN_CODE

_MAX_HEAPS = 16
_MAX_ENTRIES = 8192
_MAX_NAME = 128
_STARTED = "StubRoutines._call_stub_return_address"
"""It is set once the heaps exist."""
# Each member of `struct jvm` in hotspot.h, and the field that it is in one release or another.
_OFFSETS = {
    "blob_name": ("CodeBlob._name",),
    "compile_id": ("nmethod._compile_id",),
    "method": ("nmethod._method", "CompiledMethod._method"),
    "const_method": ("Method._constMethod",),
    "constants": ("ConstMethod._constants",),
    "name_index": ("ConstMethod._name_index",),
    "pool_holder": ("ConstantPool._pool_holder",),
    "class_name": ("Klass._name",),
    "symbol_length": ("Symbol._length",),
    "symbol_body": ("Symbol._body",),
}
_SIZES = {"block_size": "HeapBlock", "pool_size": "ConstantPool"}


class HotSpotHooks(Hooks):
    def symbolize_code(self, series: str, code: CodeObject, at: Positions) -> list[Symbol]:
        """A method has its class in place of a file; a stub has none."""
        # A hidden class, such as a lambda's, has a plus where Java shows a slash.
        holder = c_string(code.file[0]).replace("/", ".").replace("+0x", "/0x")
        if not (name := c_string(code.name[0])):
            return [UNKNOWN_CODE] * len(at)
        return [Symbol(f"{holder}.{name}" if holder else name)] * len(at)


HOOKS = HotSpotHooks()


class VmTables:
    def __init__(self, memory: int, symbols: Mapping[str, int]) -> None:
        """`symbols` has the addresses of the gHotSpotVM variables, without that prefix."""
        self._memory, self._symbols = memory, symbols
        self._text = cache(self._read_text)
        self._fields = self._read_fields()
        """Offsets, and the addresses of static members."""
        size = self._variable("TypeEntrySizeOffset")
        self._sizes = {name: self._number(entry + size) for name, entry in self._entries("Type")}

    @property
    def started(self) -> bool:
        """The tables are filled in as the JVM starts: trust those that are read after this."""
        return bool(self._fields.get(_STARTED) and self._member(0, _STARTED))

    def offsets(self) -> dict[str, int]:
        found = {member: self._field(*fields) for member, fields in _OFFSETS.items()}
        return found | {member: self._sizes[name] for member, name in _SIZES.items()}

    def heaps(self) -> list[tuple[int, int, int, int]]:
        """Each one's start, reserved size, segment map, and the bits of a segment's size."""
        found = []
        for heap in self._heap_addresses():
            code, segments = (heap + self._field(f"CodeHeap.{f}") for f in ("_memory", "_segmap"))
            start = self._member(code, "VirtualSpace._low_boundary")
            size = self._member(code, "VirtualSpace._high_boundary") - start
            bits = self._member(heap, "CodeHeap._log2_segment_size", 1)
            found.append((start, size, self._member(segments, "VirtualSpace._low_boundary"), bits))
        return found

    def is_set(self, flag: str) -> bool:
        """Whether a boolean -XX flag is on, wherever it was given."""
        owner = "JVMFlag" if "JVMFlag" in self._sizes else "Flag"
        first, count = self._member(0, f"{owner}.flags"), self._member(0, f"{owner}.numFlags")
        for index in range(min(count, _MAX_ENTRIES)):
            entry = first + index * self._sizes[owner]
            if (name := self._member(entry, f"{owner}._name")) and self._text(name) == flag:
                return bool(self._number(self._member(entry, f"{owner}._addr"), 1))
        return False

    def _heap_addresses(self) -> list[int]:
        if "CodeCache._heap" in self._fields:  # Java 8
            return [self._member(0, "CodeCache._heap")]
        heaps = self._member(0, "CodeCache._heaps")
        items = self._member(heaps, "GrowableArray<int>._data")
        length = self._field("GrowableArrayBase._len", "GenericGrowableArray._len")
        count = min(self._number(heaps + length, 4), _MAX_HEAPS)
        return [self._number(items + 8 * index) for index in range(count)]

    def _read_fields(self) -> dict[str, int]:
        field, offset, address = (
            self._variable(f"StructEntry{part}Offset")
            for part in ("FieldName", "Offset", "Address")
        )
        fields = {}
        for owner, entry in self._entries("Struct"):
            place = self._number(entry + address) or self._number(entry + offset)
            fields[f"{owner}.{self._text(self._number(entry + field))}"] = place
        return fields

    def _entries(self, table: str) -> Iterator[tuple[str, int]]:
        """The name of each entry's type, and the entry's address."""
        first, stride = self._variable(f"{table}s"), self._variable(f"{table}EntryArrayStride")
        offset = self._variable(f"{table}EntryTypeNameOffset")
        for index in range(_MAX_ENTRIES if stride else 0):
            if not (name := self._number(first + index * stride + offset)):
                return
            yield self._text(name), first + index * stride

    def _variable(self, name: str) -> int:
        return self._number(self._symbols[name])

    def _field(self, *names: str) -> int:
        for name in names:
            if name in self._fields:
                return self._fields[name]
        raise BadBinary(f"its tables lack {names[0]}")

    def _member(self, address: int, field: str, size: int = 8) -> int:
        return self._number(address + self._field(field), size)

    def _read_text(self, address: int) -> str:
        return c_string(self._read(address, _MAX_NAME))

    def _number(self, address: int, size: int = 8) -> int:
        return int.from_bytes(self._read(address, size), "little")

    def _read(self, address: int, size: int) -> bytes:
        try:
            if data := os.pread(self._memory, size, address):
                return data
        except (OSError, OverflowError):
            pass
        raise BadBinary("its memory cannot be read")
