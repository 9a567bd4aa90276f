"""Reads the names of modules, attributes and variables."""

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.runtimes.cpython.heap.containers import Entries
from ebpfprof.runtimes.cpython.heap.layout import LENGTH, STRING_STATE, TYPE, Layout
from ebpfprof.worker.snapshot.memory import Memory

_INTERNED, _COMPACT, _ASCII = 3, 1 << 5, 1 << 6
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}
_LONGEST = 200
_COMMON_KEYS = 256
_MOST_VARIABLES = 1 << 12
_CELLS_310, _FREE_310 = 88, 80


class Names:
    def __init__(self, memory: Memory, layout: Layout, interned: dict[str, int]) -> None:
        """`interned` remembers where the strings that have been looked up are."""
        self._memory, self._layout, self._interned = memory, layout, interned
        self._variables: dict[int, list[int]] = {}

    def text(self, string: int) -> str:
        """Empty if it is no string."""
        memory, at = self._memory, self._layout.at
        kind, length, _, state = memory.unpack("<4q", string + TYPE)
        width = state >> 2 & 7
        if kind != self._layout.string_type or not state & _COMPACT or width not in _ENCODINGS:
            return ""
        start = string + at["ascii_text" if state & _ASCII else "wide_text"]
        data = memory.read(start, width * min(max(length, 0), _LONGEST))
        return data.decode(_ENCODINGS[width], errors="replace")

    def identifier(self, string: int) -> str | None:
        """The compiler interns its names. Data that was put into a `__dict__` is not interned."""
        if self._memory.u32(string + STRING_STATE) & _INTERNED:
            return text if (text := self.text(string)).isidentifier() else None
        return None

    def look_up(self, entries: Entries, count: int, name: str) -> I64:
        """The value that each of `count` dicts has for the name, or zero."""
        if self.identifier(self._interned.get(name, 0)) != name:
            # Nearly all of the dicts have it, so it is among the commonest keys.
            keys, counts = np.unique(entries.keys, return_counts=True)
            commonest = keys[(-counts).argsort()[:_COMMON_KEYS]].tolist()
            self._interned[name] = next((k for k in commonest if self.identifier(k) == name), 0)
        named = entries.keys == self._interned[name]
        values = np.zeros(count, np.int64)
        values[entries.owners[named]] = entries.values[named]
        return values

    def items(self, names: int) -> list[int]:
        """Of a short tuple."""
        length = min(max(self._memory.word(names + LENGTH), 0), _MOST_VARIABLES)
        return list(self._memory.unpack(f"<{length}q", names + self._layout.at["tuple_items"]))

    def variables(self, code: int) -> list[int]:
        """The names of a frame's variables. Arguments come first, and the closure's come last."""
        if code not in self._variables:
            members = [self._layout.at["code_variables"]]
            members += [_CELLS_310, _FREE_310] if self._layout.minor == 10 else []
            tuples = (self._memory.word(code + member) for member in members)
            self._variables[code] = [name for each in tuples for name in self.items(each)]
        return self._variables[code]
