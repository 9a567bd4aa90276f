"""The names behind CRuby's IDs."""

from ebpfprof.runtimes.ruby.heap.layout import KIND_MASK, USER1, Kind, Layout
from ebpfprof.worker.snapshot.memory import Memory

SCOPE_BITS = 4
_IDS_IN_A_PART = 512
_LONGEST_NAME = 200
_STATIC_SYMBOL = 0xC


class Symbols:
    def __init__(self, memory: Memory, layout: Layout, table: int) -> None:
        """`table` is the address of `ruby_global_symbols`."""
        self._memory, self._layout, self._table = memory, layout, table
        self._names: dict[int, str | None] = {}

    def name(self, identifier: int) -> str | None:
        operator = identifier <= self._layout.last_operator
        return self.numbered(identifier if operator else identifier >> SCOPE_BITS)

    def numbered(self, serial: int) -> str | None:
        if serial not in self._names:
            part, place = divmod(serial, _IDS_IN_A_PART)
            parts = self._memory.word(self._table + 16)
            self._names[serial] = self.text(self.element(self.element(parts, part), 2 * place))
        return self._names[serial]

    def of_symbol(self, symbol: int) -> str | None:
        if symbol & 0xFF == _STATIC_SYMBOL:
            return self.name(symbol >> 8)
        flags, _, _, string = self._memory.unpack("4q", symbol)
        return self.text(string) if flags & KIND_MASK == Kind.SYMBOL else None

    def text(self, string: int) -> str | None:
        """Only for the Strings that the interpreter keeps as names."""
        flags, _, length, pointer = self._memory.unpack("4q", string)
        if flags & KIND_MASK != Kind.STRING:
            return None
        if not flags & USER1 and self._layout.variable_width:
            pointer = string + 24
        elif not flags & USER1:
            pointer, length = string + 16, flags >> 14 & 31
        data = self._memory.read(pointer, min(max(length, 0), _LONGEST_NAME))
        return data.decode(errors="replace")

    def element(self, array: int, index: int) -> int:
        """Of an Array. Zero if there is none."""
        flags, _, length, _, pointer = self._memory.unpack("5q", array)
        if flags & USER1:
            pointer, length = array + 16, flags >> 15 & self._layout.array_length_mask
        inside = flags & KIND_MASK == Kind.ARRAY and 0 <= index < length
        return self._memory.word(pointer + 8 * index) if inside else 0
