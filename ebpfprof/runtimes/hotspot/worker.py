"""Names a JVM's methods, and finds its compiled code by the tables that it has for debuggers.

The code heaps are described in src/hotspot/share/memory/heap.cpp.
"""

import os

from ebpfprof.common.symbols import Symbol
from ebpfprof.common.text import c_string
from ebpfprof.runtimes.hotspot.names import class_name
from ebpfprof.runtimes.hotspot.tables import VmTables
from ebpfprof.worker.elf.file import BadBinary
from ebpfprof.worker.hooks import Hooks
from ebpfprof.worker.jobs.code import CodeObject, Positions
from ebpfprof.worker.jobs.perf_map import UNKNOWN_CODE

_MAX_HEAPS = 16
# Each member of `struct jvm` in hotspot.h, and the field that it is in one release or another.
_OFFSETS = {
    "blob_name": ("CodeBlob._name",),
    "compile_id": ("nmethod._compile_id",),
    "method": ("nmethod._method", "CompiledMethod._method"),
    "const_method": ("Method._constMethod",),
    "constants": ("ConstMethod._constants",),
    "name_index": ("ConstMethod._name_index",),
    "pool_holder": ("ConstantPool._pool_holder",),
    "class_name": ("Klass._name",),
    "symbol_length": ("Symbol._length",),
    "symbol_body": ("Symbol._body",),
}
_SIZES = {"block_size": "HeapBlock", "pool_size": "ConstantPool"}


class HotSpotHooks(Hooks):
    def symbolize_code(self, series: str, code: CodeObject, at: Positions) -> list[Symbol]:
        """A method has its class in place of a file; a stub has none."""
        holder = class_name(c_string(code.file[0]))
        if not (name := c_string(code.name[0])):
            return [UNKNOWN_CODE] * len(at)
        return [Symbol(f"{holder}.{name}" if holder else name)] * len(at)


HOOKS = HotSpotHooks()


def read_memory(memory: int, address: int, size: int) -> bytes:
    try:
        if data := os.pread(memory, size, address):
            return data
    except (OSError, OverflowError):
        pass
    raise BadBinary("its memory cannot be read")


def code_offsets(tables: VmTables) -> dict[str, int]:
    found = {member: tables.field(*fields) for member, fields in _OFFSETS.items()}
    return found | {member: tables.sizes[name] for member, name in _SIZES.items()}


def code_heaps(tables: VmTables) -> list[tuple[int, int, int, int]]:
    """Each one's start, reserved size, segment map, and the bits of a segment's size."""
    found = []
    for heap in _heap_addresses(tables):
        code, segments = (heap + tables.field(f"CodeHeap.{f}") for f in ("_memory", "_segmap"))
        start = tables.member(code, "VirtualSpace._low_boundary")
        size = tables.member(code, "VirtualSpace._high_boundary") - start
        bits = tables.member(heap, "CodeHeap._log2_segment_size", size=1)
        found.append((start, size, tables.member(segments, "VirtualSpace._low_boundary"), bits))
    return found


def keeps_frame_pointers(tables: VmTables) -> bool:
    """Wherever the flag was given."""
    address = tables.flags().get("PreserveFramePointer")
    return bool(address and tables.number(address, 1))


def _heap_addresses(tables: VmTables) -> list[int]:
    if "CodeCache._heap" in tables.fields:  # Java 8
        return [tables.member(0, "CodeCache._heap")]
    heaps = tables.member(0, "CodeCache._heaps")
    items = tables.member(heaps, "GrowableArray<int>._data")
    length = tables.member(heaps, "GrowableArrayBase._len", "GenericGrowableArray._len", size=4)
    return [tables.number(items + 8 * index) for index in range(min(length, _MAX_HEAPS))]
