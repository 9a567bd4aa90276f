"""The structs and enums of one of our BPF objects, so that they are written only in C.

A type that no map, variable or function mentions needs `EXPORT` in the C source.
The format is described in the kernel's Documentation/bpf/btf.rst.
"""

import ctypes
import enum
import functools
from pathlib import Path
from struct import Struct, unpack_from
from typing import Any, NamedTuple

import numpy as np

from ebpfprof.capture.kernel.libbpf import library

_INT, _POINTER, _ARRAY, _STRUCT, _UNION, _ENUM = range(1, 7)
_PROTOTYPE, _VARIABLE, _SECTION, _TAG, _ENUM64 = 13, 14, 15, 17, 19
_FIXED_WORDS = {_INT: 1, _ARRAY: 3, _VARIABLE: 1, _TAG: 1}
_WORDS_PER_MEMBER = {_STRUCT: 3, _UNION: 3, _ENUM: 2, _PROTOTYPE: 2, _SECTION: 3, _ENUM64: 3}
_SIGNED = 1 << 24
_STRUCT_CODES = {1: "b", 2: "h", 4: "i", 8: "q"}
OBJECTS = Path(__file__).parent / "objects"


class _Type(NamedTuple):
    kind: int
    name: int
    size_or_type: int
    words: tuple[int, ...]


class Btf:
    def __init__(self, raw: bytes) -> None:
        header, types_at, types_size, strings_at = unpack_from("<4I", raw, 4)
        self._strings = raw[header + strings_at :]
        words = unpack_from(f"<{types_size // 4}I", raw, header + types_at)
        self._types = [_Type(0, 0, 0, ())]
        at = 0
        while at < len(words):
            name, info, size_or_type = words[at : at + 3]
            kind, members = info >> 24 & 0x1F, info & 0xFFFF
            end = at + 3 + _FIXED_WORDS.get(kind, members * _WORDS_PER_MEMBER.get(kind, 0))
            self._types.append(_Type(kind, name, size_or_type, words[at + 3 : end]))
            at = end
        self._ids = {
            self._string(found.name): type_id
            for type_id, found in enumerate(self._types)
            if found.kind in (_STRUCT, _UNION, _ENUM, _ENUM64, _SECTION)
        }
        self.dtype = functools.cache(self._dtype)

    @classmethod
    def from_handle(cls, handle: int) -> "Btf":
        """From a `struct btf *` of libbpf."""
        size = ctypes.c_uint()
        raw = library().btf__raw_data(handle, ctypes.byref(size))
        return cls(ctypes.string_at(raw, size.value))

    def struct(self, name: str) -> np.dtype[Any]:
        return self.dtype(self._ids[name])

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
        kind, _, _, words = self._types[self._ids[name]]
        step = _WORDS_PER_MEMBER[kind]
        return {
            self._string(words[at]): words[at + 1] | (words[at + 2] << 32 if step == 3 else 0)
            for at in range(0, len(words), step)
        }

    def enum_class(self, name: str, prefix: str = "") -> Any:
        """The enumerators as an IntEnum, named without `prefix`. Making one takes 0.1 ms."""
        members = {key.removeprefix(prefix): value for key, value in self.enum(name).items()}
        return enum.IntEnum(name, members)

    def variables(self, section: str) -> dict[str, tuple[int, np.dtype[Any]]]:
        """The offset and type of each variable of a data section."""
        words = self._types[self._ids[section]].words
        return {
            self._string(self._types[variable].name): (offset, self.dtype(variable))
            for variable, offset in zip(words[::3], words[1::3], strict=True)
        }

    def _dtype(self, type_id: int) -> np.dtype[Any]:
        kind, _, size, words = self._types[type_id]
        if kind == _INT:
            return np.dtype(f"<{'i' if words[0] & _SIGNED else 'u'}{size}")
        if kind in (_POINTER, _ENUM, _ENUM64):
            return np.dtype(f"<u{8 if kind == _POINTER else size}")
        if kind == _ARRAY:
            return np.dtype((self.dtype(words[0]), (words[2],)))
        if kind in (_STRUCT, _UNION):
            members = [words[at : at + 3] for at in range(0, len(words), 3) if words[at]]
            layout: Any = {
                "names": [self._string(name) for name, _, _ in members],
                "formats": [self.dtype(member) for _, member, _ in members],
                "offsets": [bits // 8 for _, _, bits in members],
                "itemsize": size,
            }
            composite: np.dtype[Any] = np.dtype(layout)
            return composite
        return self.dtype(size)  # a typedef, a qualifier or a variable

    def _string(self, offset: int) -> str:
        return self._strings[offset : self._strings.index(0, offset)].decode()


@functools.cache
def types_of(name: str) -> Btf:
    """The types of `NAME.bpf.o` without loading it, which needs no privileges."""
    path = OBJECTS / f"{name}.bpf.o"
    if not (handle := library().btf__parse_elf(bytes(path), None)):
        raise OSError(ctypes.get_errno(), "no BTF", path)
    try:
        return Btf.from_handle(handle)
    finally:
        library().btf__free(handle)
