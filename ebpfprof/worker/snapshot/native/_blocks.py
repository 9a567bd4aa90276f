"""Collects the blocks of a native heap. C++ objects are named by their class, the rest by size."""

import re
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64, U16
from ebpfprof.common.snapshots import Role
from ebpfprof.worker.snapshot.heap import ObjectType
from ebpfprof.worker.snapshot.objects import union
from ebpfprof.worker.snapshot.spans import Spans
from ebpfprof.worker.snapshot.target import Module, Target
from ebpfprof.worker.symbolize.demangle import function_name

_STEP = 8
_LARGEST_EXACT = 1024
_FIRST_RANGE = _LARGEST_EXACT // _STEP + 1
_SIEVE_SHIFT = 20
_MOST_LOOKUPS = 1 << 14
_MANGLED_TYPE = re.compile(r"\*?([\dNSZ][\w$.]+)", re.ASCII)
_MADE_SHARED = re.compile(
    r"std::(?:_Sp_counted_ptr_inplace|\w+::__shared_ptr_emplace)"
    r"<(.+), std::(?:\w+::)?allocator<(?:void|\1 ?)>.*"
)
_STANDARD = ("std::", "__gnu_cxx::", "__cxxabiv1::")


def _size_types() -> list[ObjectType]:
    names = [f"{size} B block" for size in range(0, _LARGEST_EXACT + 1, _STEP)]
    for unit in ("KB", "MB", "GB", "TB"):
        names += [f"{1 << power} to {2 << power} {unit} block" for power in range(10)]
    return list(map(ObjectType, names))


class Blocks(NamedTuple):
    addresses: I64
    """In ascending order."""
    sizes: I64
    first_words: I64


class BlockTable:
    def __init__(self, target: Target) -> None:
        self._target = target
        self.types = _size_types()
        self._parts = [(np.zeros(0, np.int64), np.zeros(0, np.uint8), np.zeros(0, np.uint16))]
        constant = Spans.of(r[:2] for r in target.memory.regions if r.permissions == "r--p")
        self._constants = constant & union([module.spans for module in target.modules])
        self._sieve = np.zeros(1 << 16, np.bool_)
        """By some bits of an address: whether it may be that of a constant."""
        for start, end in self._constants:
            self._sieve[np.arange(start >> _SIEVE_SHIFT, (end >> _SIEVE_SHIFT) + 1) & 0xFFFF] = True
        self._numbers: dict[int, int] = {}
        """By a block's first word: its class's place in the table, or 0."""

    def add(self, blocks: Blocks) -> None:
        if len(blocks.addresses):
            sizes = blocks.sizes.astype(np.min_scalar_type(blocks.sizes.max()))
            self._parts.append((blocks.addresses, sizes, self._types_of(*blocks[1:])))

    def columns(self) -> tuple[I64, np.ndarray, U16]:
        """The addresses in ascending order, the sizes, and indexes of `types`. Only once."""
        self._parts.sort(key=lambda part: part[0][:1].tolist())
        parts = list(zip(*self._parts, strict=True))
        self._parts.clear()
        addresses, sizes, types = (np.concatenate(parts.pop(0)) for _ in range(3))
        if (addresses[1:] > addresses[:-1]).all():
            return addresses, sizes, types
        order = addresses.argsort(kind="stable")
        return addresses[order], sizes[order], types[order]

    def _types_of(self, sizes: I64, first_words: I64) -> U16:
        types = (sizes // _STEP).astype(np.uint16)
        large = np.flatnonzero(sizes > _LARGEST_EXACT)
        types[large] = _FIRST_RANGE + np.frexp((sizes[large] - 1) // _LARGEST_EXACT)[1] - 1
        near = np.flatnonzero(self._sieve[(first_words >> _SIEVE_SHIFT).astype(np.uint16)])
        if len(near := near[self._constants.holds(first_words[near])]):
            words, places = np.unique(first_words[near], return_inverse=True)
            classes = np.array(list(map(self._number, words.tolist())), np.uint16)[places]
            types[near[classes > 0]] = classes[classes > 0]
        return types

    def _number(self, word: int) -> int:
        if word % 8 == 0 and word not in self._numbers and len(self._numbers) < _MOST_LOOKUPS:
            self._numbers[word] = 0
            if (module := self._target.module_at(word)) and (name := self._class(module, word)):
                self._numbers[word] = len(self.types)
                self.types.append(_class_type(name))
        return self._numbers.get(word, 0)

    def _class(self, module: Module, vtable: int) -> str | None:
        """By the Itanium C++ ABI, two words precede the functions that an object points to."""
        memory = self._target.memory
        offset_to_top, type_info, function = memory.unpack("3q", vtable - 16)
        code = memory.region_at(function)
        if offset_to_top or not code or code.permissions[2] != "x":
            return None
        if type_info:
            mangled = self._name_in(type_info)
        else:
            names, (index,) = module.variables_at(np.array([vtable]))
            mangled = names[index][4:] if names[index].startswith("_ZTV") else None
        return _demangled_type(mangled) if mangled else None

    def _name_in(self, type_info: int) -> str | None:
        """A `type_info` is itself an object of one of the ABI's classes."""
        memory = self._target.memory
        vtable, name = memory.unpack("2q", type_info)
        own_name = memory.word(memory.word(vtable - 8) + 8)
        if not self._target.module_at(name) or "__cxxabiv1" not in memory.text(own_name, 16):
            return None
        found = _MANGLED_TYPE.fullmatch(memory.text(name, 2048))
        return found[1] if found else None


def _class_type(name: str) -> ObjectType:
    """`make_shared` puts the object into the block that counts its references."""
    if shared := _MADE_SHARED.fullmatch(name):
        return ObjectType(f"std::shared_ptr<{shared[1]}>", _class_type(shared[1]).role)
    return ObjectType(name, Role.BUILTIN if name.startswith(_STANDARD) else Role.OWN)


def _demangled_type(mangled: str) -> str:
    return function_name(f"_ZTV{mangled}").removeprefix("vtable for ")
