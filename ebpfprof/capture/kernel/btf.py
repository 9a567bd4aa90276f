"""The types of one of our BPF objects as numpy dtypes, so that layouts are written only in C.

The format is described in the kernel's Documentation/bpf/btf.rst.
"""

import struct
from typing import Any, NamedTuple

import numpy as np

_INT, _POINTER, _ARRAY, _STRUCT, _UNION, _ENUM = range(1, 7)
_PROTOTYPE, _VARIABLE, _SECTION, _TAG, _ENUM64 = 13, 14, 15, 17, 19
_FIXED_WORDS = {_INT: 1, _ARRAY: 3, _VARIABLE: 1, _TAG: 1}
_WORDS_PER_MEMBER = {_STRUCT: 3, _UNION: 3, _ENUM: 2, _PROTOTYPE: 2, _SECTION: 3, _ENUM64: 3}
_SIGNED = 1 << 24


class _Type(NamedTuple):
    kind: int
    name: int
    size_or_type: int
    words: tuple[int, ...]


class Btf:
    def __init__(self, raw: bytes) -> None:
        header, types_at, types_size, strings_at = struct.unpack_from("<4I", raw, 4)
        self._strings = raw[header + strings_at :]
        words = struct.unpack_from(f"<{types_size // 4}I", raw, header + types_at)
        self._types = [_Type(0, 0, 0, ())]
        at = 0
        while at < len(words):
            name, info, size_or_type = words[at : at + 3]
            kind, members = info >> 24 & 0x1F, info & 0xFFFF
            end = at + 3 + _FIXED_WORDS.get(kind, members * _WORDS_PER_MEMBER.get(kind, 0))
            self._types.append(_Type(kind, name, size_or_type, words[at + 3 : end]))
            at = end

    def struct(self, name: str) -> np.dtype[Any]:
        return self.dtype(self._find(name, _STRUCT, _UNION))

    def enum(self, name: str) -> dict[str, int]:
        words = self._types[self._find(name, _ENUM)].words
        return {self._string(words[at]): words[at + 1] for at in range(0, len(words), 2)}

    def variables(self, section: str) -> dict[str, tuple[int, np.dtype[Any]]]:
        """The offset and type of each variable of a data section."""
        words = self._types[self._find(section, _SECTION)].words
        return {
            self._string(self._types[variable].name): (offset, self.dtype(variable))
            for variable, offset in zip(words[::3], words[1::3], strict=True)
        }

    def dtype(self, type_id: int) -> np.dtype[Any]:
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

    def _find(self, name: str, *kinds: int) -> int:
        for type_id, found in enumerate(self._types):
            if found.kind in kinds and self._string(found.name) == name:
                return type_id
        raise KeyError(name)

    def _string(self, offset: int) -> str:
        return self._strings[offset : self._strings.index(0, offset)].decode()
