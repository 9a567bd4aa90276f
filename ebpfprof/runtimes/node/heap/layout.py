"""Where one build of V8 keeps things, from its `v8dbg_*` symbols and its version.

A slot is the number of a word in an object. Slot 0 holds the object's map.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64, Bools
from ebpfprof.runtimes.node.x86_64 import incremented_fields
from ebpfprof.worker.snapshot.heap import Unreadable
from ebpfprof.worker.snapshot.target import Binary

TAG = 1
"""Added to an object's address in a strong pointer. A weak one has 3 added."""
SMI_SHIFT = 32

_PREFIX = "v8dbg_"
_VERSION = "_ZN2v88internal7Version6major_E", "_ZN2v88internal7Version6minor_E"
_FULL_COLLECTION = "_ZN2v88internal4Heap11MarkCompactEv"
_ANY_COLLECTION = "_ZN2v88internal4Heap36GarbageCollectionPrologueInSafepointEv"
_POINTER_BITS = np.int64(-(1 << 47) | 7)


class PageHeader(NamedTuple):
    """The words of MemoryChunk in src/heap/memory-chunk.h, or of its metadata if it has any."""

    size: int
    heap: int
    start: int
    end: int
    allocated: int
    owner: int
    next: int
    has_metadata: bool
    """The page starts with its flags and a pointer to the rest. Otherwise the flags are second."""
    large_flag: int
    list_in_space: int
    """The word of a Space that points to its first page."""


class _Release(NamedTuple):
    page: PageHeader
    state_distance: int
    """From `gc_state_` to `ms_count_`, in src/heap/heap.h."""
    free_unit: int = 1
    """The bytes in which a FreeSpace gives its size."""


_RELEASES = {
    (10, 2): _Release(PageHeader(0, 2, 3, 4, 5, 8, 29, False, 0x20, 21), 0x28),  # Node 18
    (11, 3): _Release(PageHeader(0, 2, 3, 4, 5, 8, 33, False, 0x80, 5), 0x18),  # Node 20
    (12, 4): _Release(PageHeader(2, 3, 4, 5, 6, 9, 33, True, 0x80, 5), 0x18),  # Node 22
    (13, 6): _Release(PageHeader(6, 8, 9, 7, 3, 10, 33, True, 0x400, 5), 0x18, 8),  # Node 24
}


def is_pointer(words: I64) -> Bools:
    """Whether each looks like a strong pointer to an object."""
    flags: Bools = words & _POINTER_BITS == TAG
    return flags


class Layout:
    def __init__(self, binary: Binary) -> None:
        version = tuple(int.from_bytes(_contents(binary, name), "little") for name in _VERSION)
        self.name = "V8 {}.{}".format(*version)
        if version not in _RELEASES:
            raise Unreadable(f"{self.name} is not supported, only that of Node 18, 20, 22 and 24")
        self.page, distance, self.free_unit = _RELEASES[version[0], version[1]]

        self._constants = dict(_constants(binary))
        if self._constants.get("TaggedSize") != 8 or self["SmiShiftSize"] != SMI_SHIFT - 1:
            raise Unreadable("this build compresses its pointers, or lacks the v8dbg symbols")
        self.class_names: dict[int, str] = {}
        """By instance type."""
        self._types: dict[str, int] = {}
        self._offsets: dict[str, int] = {}
        for name, value in self._constants.items():
            if match := re.fullmatch(r"type_(\w+?)__(\w+)_TYPE", name):
                self.class_names[value], self._types[match[2]] = match[1], value
            elif match := re.match(r"class_(\w+?)__(\w+?)__", name):
                self._offsets[f"{match[1]}.{match[2]}"] = value
        self._add_unlisted()

        # The count of all collections follows that of the full ones.
        any_kind = incremented_fields(_contents(binary, _ANY_COLLECTION))
        full = incremented_fields(_contents(binary, _FULL_COLLECTION))
        if len(counts := [offset for offset in full if offset + 4 in any_kind]) != 1:
            raise Unreadable("this build's count of collections was not found")
        self.gc_state = counts[0] - distance
        self.gc_state_format = f"<I{distance - 4}xII"
        """Of the state, the count of full collections and the count of all."""

    def __getitem__(self, name: str) -> int:
        return _known(self._constants, name)

    def type(self, name: str) -> int:
        """An instance type, such as `JS_ARRAY`."""
        return _known(self._types, name)

    def slot(self, field: str) -> int:
        """Of a field such as `JSFunction.context`."""
        return _known(self._offsets, field) // 8

    def is_context(self, kinds: np.ndarray) -> Bools:
        flags: Bools = (kinds >= self["FirstContextType"]) & (kinds <= self["LastContextType"])
        return flags

    def is_function(self, kinds: np.ndarray) -> Bools:
        flags: Bools = (kinds >= self.type("JS_FUNCTION")) & (kinds <= self.type("LAST_FUNCTION"))
        return flags

    def is_external_string(self, kinds: np.ndarray) -> Bools:
        form = kinds & self["StringRepresentationMask"]
        flags: Bools = (kinds < self["FirstNonstringType"]) & (form == self["ExternalStringTag"])
        return flags

    def _add_unlisted(self) -> None:
        """Types that have no symbol. Torque numbers a class's subclasses in a fixed order."""
        arrays, contexts = self.type("FIXED_ARRAY"), self["FirstContextType"]
        vectors, functions = self.type("FEEDBACK_VECTOR"), self.type("JS_FUNCTION")
        self._types |= {
            "BIGINT": self.type("HEAP_NUMBER") - 1,
            "EPHEMERON_HASH_TABLE": arrays + 2,
            "FUNCTION_CONTEXT": contexts + 5,
            "MODULE_CONTEXT": contexts + 6,
            "NATIVE_CONTEXT": contexts + 7,
            "SCRIPT_CONTEXT": contexts + 8,
            "FEEDBACK_METADATA": vectors - 1,
            "FILLER": vectors + 1,
            "FREE_SPACE": vectors + 2,
            "LAST_FUNCTION": self._constants.get("LastJSFunctionType", functions + 15),
        }
        self._types.setdefault("INSTRUCTION_STREAM", self.type("CODE"))
        script = "SharedFunctionInfo.script"
        self._offsets.setdefault(script, self._offsets.get(f"{script}_or_debug_info", 0))


def _known(table: dict[str, int], name: str) -> int:
    if name not in table:
        raise Unreadable(f"this build does not describe {name}")
    return table[name]


def _contents(binary: Binary, symbol: str) -> bytes:
    if not (found := binary.sources.find(symbol)):
        raise Unreadable("this build's symbols were stripped")
    return binary.elf.read(found.address, min(found.size, 1 << 16))


def _constants(binary: Binary) -> Iterator[tuple[str, int]]:
    """They lie together, those that are zero in the .bss and the others in the .data."""
    table = next(binary.sources.tables())
    for anchor, in_file in (("SmiTag", False), ("HeapObjectTag", True)):
        if found := table.find(_PREFIX + anchor):
            addresses = np.arange(found.address - 4096, found.address + 4096, 4, dtype=np.uint64)
            names, numbers = table.variables_at(addresses)
            for address, number in zip(addresses.tolist(), numbers.tolist(), strict=True):
                if names[number].startswith(_PREFIX):
                    data = binary.elf.read(address, 4) if in_file else b""
                    value = int.from_bytes(data, "little", signed=True)
                    yield names[number].removeprefix(_PREFIX), value
