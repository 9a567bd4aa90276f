"""The structs and enums of one of our BPF objects, so that they are written only in C.

A type that no map, variable or function mentions needs `EXPORT` in the C source.
The format is described in the kernel's Documentation/bpf/btf.rst.
"""

import ctypes
import enum
import functools
import weakref
from pathlib import Path
from struct import Struct, iter_unpack
from typing import Any, NamedTuple

import numpy as np

from ebpfprof.capture.kernel.libbpf import library

_SIGNED = 1 << 24
_STRUCT_CODES = {1: "b", 2: "h", 4: "i", 8: "q"}
OBJECTS = Path(__file__).parent / "objects"


class Kind:
    """BTF_KIND_*, as far as we need them."""

    INT, PTR, ARRAY, STRUCT, UNION, ENUM = range(1, 7)
    FUNC, DATASEC, ENUM64 = 12, 15, 19


_MEMBER_WORDS = {Kind.INT: 1, Kind.ENUM: 2} | dict.fromkeys(
    (Kind.ARRAY, Kind.STRUCT, Kind.UNION, Kind.DATASEC, Kind.ENUM64), 3
)


class BtfType(NamedTuple):
    kind: int
    name: int
    size_or_type: int
    has_bit_fields: bool
    members: list[tuple[int, ...]]
    """The records that follow `struct btf_type`. An integer and an array have one."""


def read_type(handle: int, type_id: int) -> BtfType:
    """From a `struct btf *` of libbpf."""
    at = library().btf__type_by_id(handle, type_id)
    name, info, size_or_type = (ctypes.c_uint32 * 3).from_address(at)
    kind = info >> 24 & 0x1F
    members = []
    if words := _MEMBER_WORDS.get(kind):
        count = 1 if kind in (Kind.INT, Kind.ARRAY) else info & 0xFFFF
        members = list(iter_unpack(f"<{words}I", ctypes.string_at(at + 12, count * words * 4)))
    return BtfType(kind, name, size_or_type, bool(info >> 31), members)


class Btf:
    """Reads each type when it is first asked for."""

    def __init__(self, handle: int) -> None:
        """Takes over a `struct btf *` of libbpf."""
        self._handle = handle
        weakref.finalize(self, library().btf__free, handle).atexit = False
        self.dtype = functools.cache(self._dtype)
        self._id = functools.cache(self._find)

    @classmethod
    def from_handle(cls, handle: int) -> "Btf":
        """A copy, which outlives the object that `handle` belongs to."""
        size = ctypes.c_uint()
        raw = library().btf__raw_data(handle, ctypes.byref(size))
        return cls(library().btf__new(raw, size))

    def struct(self, name: str) -> np.dtype[Any]:
        return self.dtype(self._id(name, Kind.STRUCT, Kind.UNION))

    def offset(self, name: str, member: str) -> int:
        fields: Any = self.struct(name).fields
        return int(fields[member][1])

    def unpacker(self, name: str, *members: str) -> Struct:
        """Unpacks these integer members, given in the order of the C source, from one record.

        It is several times faster than numpy for a single record.
        """
        layout, end = "<", 0
        for member in members:
            offset, dtype = self.offset(name, member), self.struct(name)[member]
            code = _STRUCT_CODES[dtype.itemsize]
            layout += f"{offset - end}x{code if dtype.kind == 'i' else code.upper()}"
            end = offset + dtype.itemsize
        return Struct(layout)

    def enum(self, name: str) -> dict[str, int]:
        """The enumerators by their names in C. Values are unsigned, and may have 64 bits."""
        found = read_type(self._handle, self._id(name, Kind.ENUM, Kind.ENUM64))
        return {self._string(key): low | sum(high) << 32 for key, low, *high in found.members}

    def enum_class(self, name: str, prefix: str = "") -> Any:
        """The enumerators as an IntEnum, named without `prefix`. Making one takes 0.1 ms."""
        members = {key.removeprefix(prefix): value for key, value in self.enum(name).items()}
        return enum.IntEnum(name, members)

    def variables(self, section: str) -> dict[str, tuple[int, np.dtype[Any]]]:
        """The offset and type of each variable of a data section."""
        found = read_type(self._handle, self._id(section, Kind.DATASEC))
        return {
            self._string(read_type(self._handle, variable).name): (offset, self.dtype(variable))
            for variable, offset, _ in found.members
        }

    def _find(self, name: str, *kinds: int) -> int:
        for kind in kinds:
            if (found := library().btf__find_by_name_kind(self._handle, name.encode(), kind)) > 0:
                return int(found)
        raise KeyError(name)

    def _dtype(self, type_id: int) -> np.dtype[Any]:
        kind, _, size, _, members = read_type(self._handle, type_id)
        if kind == Kind.INT:
            return np.dtype(f"<{'i' if members[0][0] & _SIGNED else 'u'}{size}")
        if kind in (Kind.PTR, Kind.ENUM, Kind.ENUM64):
            return np.dtype(f"<u{8 if kind == Kind.PTR else size}")
        if kind == Kind.ARRAY:
            element, _, count = members[0]
            return np.dtype((self.dtype(element), (count,)))
        if kind in (Kind.STRUCT, Kind.UNION):
            named = [member for member in members if member[0]]
            layout: Any = {
                "names": [self._string(name) for name, _, _ in named],
                "formats": [self.dtype(member) for _, member, _ in named],
                "offsets": [bits // 8 for _, _, bits in named],
                "itemsize": size,
            }
            composite: np.dtype[Any] = np.dtype(layout)
            return composite
        if kind == Kind.DATASEC:  # of one variable
            return self.dtype(members[0][0])
        return self.dtype(size)  # a typedef, a qualifier or a variable

    def _string(self, offset: int) -> str:
        return str(library().btf__name_by_offset(self._handle, offset).decode())


@functools.cache
def types_of(name: str) -> Btf:
    """The types of `NAME.bpf.o` without loading it, which needs no privileges."""
    path = OBJECTS / f"{name}.bpf.o"
    if not (handle := library().btf__parse_elf(bytes(path), None)):
        raise OSError(ctypes.get_errno(), "no BTF", path)
    return Btf(handle)
