"""HotSpot's code cache, read from a running JVM by the tables that it keeps for debuggers.

The tables are described in src/hotspot/share/runtime/vmStructs.hpp, the heaps in memory/heap.cpp.
"""

import os
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

from ebpfprof.binary.elf import BadBinary

_MAX_ENTRIES = 8192
_MAX_HEAPS = 8
_MAX_HOPS = 4096
_MAX_NAME = 512
_FREE_SEGMENT = 0xFF
_SIZED = ("HeapBlock", "ConstantPool")
_METHOD_BLOBS = ("nmethod", "native nmethod")


class Unreadable(BadBinary):
    pass


class _Heap(NamedTuple):
    start: int
    end: int
    segment_map: int
    segment_bits: int


class Tables(NamedTuple):
    """What the JVM says of its own structures. It never changes."""

    sizes: dict[str, int]
    fields: dict[str, int]
    """Offsets, and the addresses of static members."""


class CodeCache:
    def __init__(
        self, memory: int, symbols: Mapping[str, int], tables: Tables | None = None
    ) -> None:
        """`symbols` has the addresses of the gHotSpotVM variables, without that prefix. `tables`
        are those of an earlier look at the same process."""
        self._memory, self._symbols = memory, symbols
        self._text = cache(self._read_text)
        self._blob_name = cache(self._read_blob_name)
        self.tables = tables or Tables(self._read_sizes(), self._read_fields())
        self._sizes, self._fields = self.tables
        self._heaps = list(self._read_heaps())

    def name(self, address: int) -> str | None:
        """Of the method or stub that lies there now."""
        try:
            heap = next((heap for heap in self._heaps if heap.start <= address < heap.end), None)
            block = heap and self._block(heap, address)
            return self._blob_name(block + self._sizes["HeapBlock"]) if block else None
        except Unreadable:
            return None

    def _block(self, heap: _Heap, address: int) -> int | None:
        """A segment's byte in the map says how far to go back towards its block's first."""
        segment = address - heap.start >> heap.segment_bits
        for _ in range(_MAX_HOPS):
            hop = self._number(heap.segment_map + segment, 1)
            if hop == _FREE_SEGMENT or hop > segment:
                break
            if not hop:
                block = heap.start + (segment << heap.segment_bits)
                return block if self._member(block, "HeapBlock::Header._used", 1) else None
            segment -= hop
        return None

    def _read_blob_name(self, blob: int) -> str:
        if (kind := self._text(self._member(blob, "CodeBlob._name"))) not in _METHOD_BLOBS:
            return kind
        owner = "nmethod" if "nmethod._method" in self._fields else "CompiledMethod"
        method = self._member(self._member(blob, f"{owner}._method"), "Method._constMethod")
        pool = self._member(method, "ConstMethod._constants")
        holder = self._member(self._member(pool, "ConstantPool._pool_holder"), "Klass._name")
        index = self._member(method, "ConstMethod._name_index", 2)
        name = self._number(pool + self._sizes["ConstantPool"] + 8 * index)
        # A hidden class, such as a lambda's, has a plus where Java shows a slash.
        return (
            f"{self._symbol(holder).replace('/', '.').replace('+0x', '/0x')}.{self._symbol(name)}"
        )

    def _read_sizes(self) -> dict[str, int]:
        size = self._variable("TypeEntrySizeOffset")
        wanted = (each for each in self._entries("Type") if each[0] in _SIZED)
        return {name: self._number(entry + size) for name, entry in wanted}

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

    def _read_heaps(self) -> Iterator[_Heap]:
        heaps = self._member(0, "CodeCache._heaps")
        items = self._member(heaps, "GrowableArray<int>._data")
        for index in range(min(self._member(heaps, "GrowableArrayBase._len", 4), _MAX_HEAPS)):
            heap = self._number(items + 8 * index)
            code, segments = (heap + self._fields[f"CodeHeap.{f}"] for f in ("_memory", "_segmap"))
            yield _Heap(
                self._member(code, "VirtualSpace._low"),
                self._member(code, "VirtualSpace._high"),
                self._member(segments, "VirtualSpace._low"),
                self._member(heap, "CodeHeap._log2_segment_size", 1),
            )

    def _entries(self, table: str) -> Iterator[tuple[str, int]]:
        """The name of each entry's type, and the entry's address."""
        first, stride = self._variable(f"{table}s"), self._variable(f"{table}EntryArrayStride")
        offset = self._variable(f"{table}EntryTypeNameOffset")
        for index in range(_MAX_ENTRIES):
            if not (name := self._number(first + index * stride + offset)):
                return
            yield self._text(name), first + index * stride

    def _variable(self, name: str) -> int:
        return self._number(self._symbols[name])

    def _member(self, address: int, field: str, size: int = 8) -> int:
        return self._number(address + self._fields[field], size)

    def _symbol(self, address: int) -> str:
        size = min(self._member(address, "Symbol._length", 2), _MAX_NAME)
        return self._read(address + self._fields["Symbol._body"], size).decode(errors="replace")

    def _read_text(self, address: int) -> str:
        return self._read(address, _MAX_NAME).partition(b"\0")[0].decode(errors="replace")

    def _number(self, address: int, size: int = 8) -> int:
        return int.from_bytes(self._read(address, size), "little")

    def _read(self, address: int, size: int) -> bytes:
        try:
            if data := os.pread(self._memory, size, address):
                return data
        except (OSError, OverflowError):
            pass
        raise Unreadable("its memory cannot be read")
