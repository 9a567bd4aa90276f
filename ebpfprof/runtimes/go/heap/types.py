"""Go's types, and the descriptors of them that every program has, stripped or not."""

import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, partial
from typing import NamedTuple

from ebpfprof.worker.snapshot.heap import ELEMENT
from ebpfprof.worker.snapshot.memory import Memory

_MOST_TYPES = 1 << 16
_MOST_FIELDS = 4096
_MOST_NESTING = 16
_LONGEST_NAME = 200
_STANDARD = re.compile(
    "archive|bufio|bytes|cmp|compress|container|context|crypto|database|debug|embed|encoding|errors"
    "|expvar|flag|fmt|go|hash|html|image|index|internal|io|iter|log|maps|math|mime|net|os|path"
    "|plugin|reflect|regexp|runtime|slices|sort|strconv|strings|structs|sync|syscall|testing|text"
    "|time|unicode|unique|vendor|weak"
)
_CONTAINERS = ("atomic.", "bytes.", "list.", "ring.", "strings.", "sync.")
# From internal/abi/type.go.
DESCRIPTOR = struct.Struct("<qq4xB2xB8xqi4x")
NAME_OFFSET, KIND_OFFSET, KIND_MASK = 40, 23, 31
_UNCOMMON, _EXTRA_STAR, _MASK_ON_DEMAND, _GC_PROGRAM = 1, 2, 16, 64


class Kind(IntEnum):
    """As `reflect.Kind`, but with all kinds that hold no pointer as one."""

    SCALAR = 0
    ARRAY = 17
    CHAN = 18
    FUNC = 19
    INTERFACE = 20
    MAP = 21
    POINTER = 22
    SLICE = 23
    STRING = 24
    STRUCT = 25
    UNSAFE_POINTER = 26

    @classmethod
    def of(cls, number: int) -> "Kind":
        return cls(number) if cls.ARRAY <= number <= cls.UNSAFE_POINTER else cls.SCALAR


_DESCRIPTOR_BYTES = {Kind.SCALAR: 48, Kind.STRING: 48, Kind.ARRAY: 72, Kind.STRUCT: 80}
"""Of the kinds that objects are named after. The package's path follows."""


class Field(NamedTuple):
    name: str
    offset: int
    type: "Type"


@dataclass(eq=False)
class Type:
    name: str
    kind: Kind
    size: int
    own: bool = False
    """It is declared outside the standard library."""
    descriptor: int = 0
    load: Callable[[], list[Field]] = list

    @cached_property
    def fields(self) -> list[Field]:
        """A kind that has an element has that as its only field. A map's is its group of slots."""
        return self.load()

    @property
    def element(self) -> "Type":
        return self.fields[0].type if self.fields else UNKNOWN

    @property
    def is_container(self) -> bool:
        """One of the standard library's, whose fields mean nothing to its users."""
        return not self.own and self.name.startswith(_CONTAINERS)

    @cached_property
    def offsets(self) -> dict[str, int]:
        return {field.name: field.offset for field in self.fields}

    def pointers(self, limit: int, depth: int = 0) -> Iterator[Field]:
        """Its pointers in the first `limit` bytes, each with a path such as `.queue.head`."""
        if self.is_container and self.name.startswith("atomic.Pointer[") and limit > 0:
            # Its pointer has no type, but an empty array before it has.
            yield Field("", 0, self.element.element)
        elif self.kind == Kind.STRUCT and depth < _MOST_NESTING:
            end = 0
            for name, offset, member in self.fields:
                if end <= offset < limit and 0 < member.size <= self.size - offset:
                    end = offset + member.size
                    for path, inner, leaf in member.pointers(limit - offset, depth + 1):
                        yield Field(
                            "" if self.is_container else f".{name}{path}", offset + inner, leaf
                        )
        elif self.kind == Kind.ARRAY and depth < _MOST_NESTING:
            step = self.element.size
            each = list(self.element.pointers(limit, depth + 1)) if 8 <= step <= self.size else []
            for offset in range(0, min(self.size, limit), step) if each else ():
                for path, inner, leaf in each:
                    if offset + inner < limit:
                        yield Field(ELEMENT + path, offset + inner, leaf)
        elif self.kind == Kind.INTERFACE:
            yield from [Field("", 8, self)] * (limit > 8)
        elif self.kind not in (Kind.SCALAR, Kind.STRUCT, Kind.ARRAY):
            yield Field("", 0, self)


UNKNOWN = Type("", Kind.SCALAR, 0)


def package_of(name: str) -> str:
    """Of a function or variable, such as `net/http` of `net/http.(*conn).serve`."""
    folder, slash, rest = name.partition("[")[0].rpartition("/")
    return folder + slash + rest.partition(".")[0]


def is_own(package: str) -> bool:
    return bool(package) and ":" not in package and not _STANDARD.fullmatch(package.split("/")[0])


class Descriptors:
    def __init__(self, memory: Memory, start: int, end: int, release: int) -> None:
        """Names count from `start`."""
        self.memory, self.start, self.end = memory, start, end
        self._offset_shift = int(release < 19)
        self._types: dict[int, Type] = {}

    def at(self, address: int) -> Type:
        """Types that reflection has made lie in the heap, and are unknown."""
        if address not in self._types:
            if not self.start <= address < self.end or len(self._types) > _MOST_TYPES:
                return UNKNOWN
            self._types[address] = self._read(address)
        return self._types[address]

    def dynamic(self, word: int) -> Type:
        """The type in an interface, whose first word is a descriptor or a table of methods."""
        second = self.memory.word(word + 8)
        return self.at(second if self.start <= second < self.end else word)

    def mask(self, address: int) -> tuple[int, int] | None:
        """The size and the pointer bitmap of a type of up to 64 words."""
        size, prefix, flags, kind, bits, _ = self._head(address)
        if 0 < prefix <= size <= 512 and not flags & _MASK_ON_DEMAND and not kind & _GC_PROGRAM:
            return size, self.memory.word(bits) & (1 << prefix // 8) - 1
        return None

    def _head(self, address: int) -> tuple[int, ...]:
        return DESCRIPTOR.unpack(self.memory.read(address, DESCRIPTOR.size))

    def _read(self, address: int) -> Type:
        size, prefix, flags, number, _, name_offset = self._head(address)
        name = self._name(self.start + name_offset)[bool(flags & _EXTRA_STAR) :]
        if address % 8 or not name or not 0 <= prefix <= size < 1 << 40:
            return UNKNOWN
        kind, package = Kind.of(number & KIND_MASK), ""
        if flags & _UNCOMMON and kind in _DESCRIPTOR_BYTES:
            offset = self.memory.u32(address + _DESCRIPTOR_BYTES[kind])
            package = self._name(self.start + offset) if offset else ""
        name = name.removeprefix("noalg.")
        return Type(name, kind, size, is_own(package), address, partial(self._load, address, kind))

    def _load(self, address: int, kind: Kind) -> list[Field]:
        first, second, third, capacity = self.memory.unpack("<4q", address + DESCRIPTOR.size)
        if kind != Kind.STRUCT:
            return [Field("", 0, self.at(third if kind == Kind.MAP else first))]
        count = third if third == capacity and third > 0 else 0
        rows = self.memory.read(second, 24 * min(count, _MOST_FIELDS))
        return [
            Field(self._name(name), offset >> self._offset_shift, self.at(member))
            for name, member, offset in struct.iter_unpack("<3q", rows)
        ]

    def _name(self, address: int) -> str:
        """A byte of flags, and the length as a varint, come first."""
        if not self.start <= address < self.end:
            return ""
        data = self.memory.read(address + 1, 2 + _LONGEST_NAME)
        skip, size = (1, data[0]) if data[0] < 0x80 else (2, data[0] & 0x7F | data[1] << 7)
        return data[skip : skip + min(size, _LONGEST_NAME)].decode(errors="replace")
