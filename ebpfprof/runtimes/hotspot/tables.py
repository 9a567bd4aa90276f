"""Reads the tables that a JVM has for debuggers: see src/hotspot/share/runtime/vmStructs.hpp."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache

from ebpfprof.common.text import c_string
from ebpfprof.worker.elf.file import BadBinary

_MAX_ENTRIES = 8192
_MAX_NAME = 128
_STARTED = "StubRoutines._call_stub_return_address"
"""It is set once the heaps exist."""


class VmTables:
    def __init__(self, read: Callable[[int, int], bytes], symbols: Mapping[str, int]) -> None:
        """`symbols` has the addresses of the gHotSpotVM variables, without that prefix."""
        self.read, self._symbols = read, symbols
        self._text = cache(self._read_text)
        self.fields = self._read_fields()
        """Offsets, and the addresses of static members."""
        size = self._variable("TypeEntrySizeOffset")
        self.sizes = {name: self.number(entry + size) for name, entry in self._entries("Type")}

    @property
    def started(self) -> bool:
        """The tables are filled in as the JVM starts: trust those that are read after this."""
        return bool(self.fields.get(_STARTED) and self.member(0, _STARTED))

    def constants(self) -> dict[str, int]:
        value = self._variable("IntConstantEntryValueOffset")
        entries = self._entries("IntConstant", key="Name")
        return {name: self.number(entry + value, 4) for name, entry in entries}

    def flags(self) -> dict[str, int]:
        """The address of each -XX flag's value."""
        owner = "JVMFlag" if "JVMFlag" in self.sizes else "Flag"
        first, count = self.member(0, f"{owner}.flags"), self.member(0, f"{owner}.numFlags")
        entries = (first + index * self.sizes[owner] for index in range(min(count, _MAX_ENTRIES)))
        return {
            self._text(name): self.member(entry, f"{owner}._addr")
            for entry in entries
            if (name := self.member(entry, f"{owner}._name"))
        }

    def field(self, *names: str) -> int:
        """By its name in one release or another."""
        for name in names:
            if name in self.fields:
                return self.fields[name]
        raise BadBinary(f"its tables lack {names[0]}")

    def member(self, address: int, *names: str, size: int = 8) -> int:
        """The address is 0 for a static member."""
        return self.number(address + self.field(*names), size)

    def number(self, address: int, size: int = 8) -> int:
        return int.from_bytes(self.read(address, size), "little")

    def _read_fields(self) -> dict[str, int]:
        field, offset, address = (
            self._variable(f"StructEntry{part}Offset")
            for part in ("FieldName", "Offset", "Address")
        )
        fields = {}
        for owner, entry in self._entries("Struct"):
            place = self.number(entry + address) or self.number(entry + offset)
            fields[f"{owner}.{self._text(self.number(entry + field))}"] = place
        return fields

    def _entries(self, table: str, key: str = "TypeName") -> Iterator[tuple[str, int]]:
        """The name and the address of each entry."""
        first, stride = self._variable(f"{table}s"), self._variable(f"{table}EntryArrayStride")
        offset = self._variable(f"{table}Entry{key}Offset")
        for index in range(_MAX_ENTRIES if stride else 0):
            if not (name := self.number(first + index * stride + offset)):
                return
            yield self._text(name), first + index * stride

    def _variable(self, name: str) -> int:
        return self.number(self._symbols[name])

    def _read_text(self, address: int) -> str:
        return c_string(self.read(address, _MAX_NAME))
