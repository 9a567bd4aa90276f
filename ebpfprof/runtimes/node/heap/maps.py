"""The maps that have been met, and what each says of its objects' size and pointers."""

import numpy as np

from ebpfprof.common.arrays import I32, I64
from ebpfprof.runtimes.node.heap.layout import SMI_SHIFT, TAG, Layout, is_pointer
from ebpfprof.runtimes.node.heap.pages import PAGE_BYTES
from ebpfprof.worker.snapshot.memory import Memory

UNKNOWN = -1
_COLLISION = -2
_BUCKETS = 1 << 20
_KINDS = 1 << 12
_MOST_TESTED = 1 << 12
ALL_SLOTS = (1 << 31) - 1

# From src/objects/map.h. These bytes follow the map's own map.
_FIELDS = np.dtype(
    [
        ("words", "u1"),
        ("first_property", "u1"),
        ("unused", "u2"),
        ("kind", "u2"),
        ("bit_field", "u1"),
        ("bit_field2", "u1"),
        ("bit_field3", "u4"),
        ("padding", "u4"),
    ]
)
SHAPE = np.dtype(
    [
        ("header", "i4"),
        ("item", "i4"),
        ("shift", "i4"),
        ("mask", "i4"),
        ("scanned", "i4"),
        ("weak", "i4"),
        ("external", "i4"),
    ]
)
"""The size is `header + item * (slot 1 >> shift & mask)`; 0 means that the object reaches to the
next one. Only the first `scanned` slots hold pointers. `weak` has a bit for each weak slot.
`external`, unless it is 0, is the first of two slots that point to native blocks."""


def _shapes_by_kind(layout: Layout) -> np.ndarray:
    """For each instance type. From HeapObject::SizeFromMap and the classes' body descriptors."""
    kind, shapes = layout.type, np.zeros(_KINDS, SHAPE)
    shapes["scanned"] = ALL_SLOTS

    def array(kinds: int | np.ndarray, item: int, header: int = 16, mask: int = ALL_SLOTS) -> None:
        shapes[["header", "item", "shift", "mask"]][kinds] = header, item, SMI_SHIFT, mask

    strings = np.arange(layout["FirstNonstringType"])
    flat = strings[strings & layout["StringRepresentationMask"] == layout["SeqStringTag"]]
    array(flat, 2)
    array(flat[flat & layout["StringEncodingMask"] == layout["OneByteStringTag"]], 1)
    array(np.arange(kind("FIXED_ARRAY"), kind("BYTE_ARRAY")), 8)
    array(np.flatnonzero(layout.is_context(np.arange(len(shapes)))), 8)
    array(kind("NATIVE_CONTEXT"), 8, header=24)
    array(kind("WEAK_FIXED_ARRAY"), 8)
    array(kind("PROPERTY_ARRAY"), 8, mask=1023)
    array(kind("BYTE_ARRAY"), 1)
    array(kind("FIXED_DOUBLE_ARRAY"), 8)
    array(kind("FREE_SPACE"), layout.free_unit, header=0)
    array(kind("DESCRIPTOR_ARRAY"), 24, header=24, mask=0xFFFF)
    shapes["shift"][kind("DESCRIPTOR_ARRAY")] = 0

    raw = "BYTE_ARRAY FIXED_DOUBLE_ARRAY HEAP_NUMBER BIGINT FEEDBACK_METADATA FREE_SPACE FILLER"
    shapes["scanned"][[*flat, *map(kind, raw.split())]] = 0
    shapes["scanned"][kind("INSTRUCTION_STREAM")] = 5
    shapes["scanned"][kind("BYTECODE_ARRAY")] = layout.slot("BytecodeArray.data")
    shapes["weak"][kind("ALLOCATION_SITE")] = 1 << layout.slot("AllocationSite.weak_next")
    # A Map's former table points to the next one. It still has the entries that it had.
    shapes["weak"][kind("FIXED_ARRAY") + 1 : kind("BYTE_ARRAY")] = 1 << 2
    shapes["weak"][kind("JS_WEAK_REF")] = 1 << 3  # The target.
    shapes["weak"][kind("WEAK_CELL")] = 1 << 2 | 1 << 3  # The target and the token.
    shapes["external"][kind("JS_ARRAY_BUFFER")] = layout.slot("JSArrayBuffer.backing_store")
    external = strings[layout.is_external_string(strings)]
    shapes["external"][external] = layout.slot("ExternalString.resource")
    return shapes


class Maps:
    """A map is an object whose own map is a meta map, and a meta map is its own map."""

    def __init__(self, memory: Memory, layout: Layout) -> None:
        self._memory, self._layout = memory, layout
        self._shapes_by_kind = _shapes_by_kind(layout)
        self.addresses: I64 = np.zeros(0, np.int64)
        """Tagged. A map goes by its index here."""
        self.fields = np.zeros(0, _FIELDS)
        self.shapes = np.zeros(0, SHAPE)
        self._buckets = np.full(_BUCKETS, UNKNOWN, np.int32)
        self._order: I64 = np.zeros(0, np.int64)
        self._metas: I64 = np.zeros(0, np.int64)

    def find(self, words: I64) -> I32:
        """The map that each word points to, or `UNKNOWN`."""
        found: I32 = self._buckets[words >> 3 & _BUCKETS - 1]
        if len(self.addresses):
            shared = np.flatnonzero(found == _COLLISION)
            places = self.addresses.searchsorted(words[shared], sorter=self._order)
            found[shared] = self._order.take(places, mode="clip")
            some = np.flatnonzero(found != UNKNOWN)
            found[some[self.addresses[found[some]] != words[some]]] = UNKNOWN
        return found

    def learn(self, words: I64) -> bool:
        """Adds the maps that any words point to, and their neighbours. False if none is new."""
        memory, words = self._memory, words[is_pointer(words)]
        words = np.unique(words[self.find(words) == UNKNOWN])
        words = words[:: len(words) // _MOST_TESTED + 1]
        owns = memory.gather(words - TAG)
        new = np.setdiff1d(owns[is_pointer(owns)], self._metas)
        heads = memory.gather(new - TAG, [("map", "i8"), ("fields", _FIELDS)])
        is_meta = (heads["map"] == new) & (heads["fields"]["kind"] == self._layout.type("MAP"))
        self._metas = np.append(self._metas, new[is_meta])
        before = len(self.addresses)
        for page in np.unique(words[np.isin(owns, self._metas)] & -PAGE_BYTES).tolist():
            contents = memory.array(page, PAGE_BYTES // 8, np.int64)
            slots = np.flatnonzero(np.isin(contents[:-2], self._metas, kind="sort"))
            slots = slots[self.find(page + 8 * slots + TAG) == UNKNOWN]
            fields = contents[slots[:, None] + [1, 2]].view(_FIELDS).reshape(-1)
            self._add(page + 8 * slots + TAG, fields)
        return len(self.addresses) > before

    def _add(self, addresses: I64, fields: np.ndarray) -> None:
        shapes, fixed = self._shapes_by_kind.take(fields["kind"], mode="clip"), fields["words"] > 0
        shapes["header"][fixed], shapes["item"][fixed] = 8 * fields["words"][fixed].astype(int), 0
        buckets = addresses >> 3 & _BUCKETS - 1
        numbers = len(self.addresses) + np.arange(len(addresses))
        self._buckets[buckets] = np.where(self._buckets[buckets] == UNKNOWN, numbers, _COLLISION)
        self.addresses = np.append(self.addresses, addresses)
        self.fields, self.shapes = np.append(self.fields, fields), np.append(self.shapes, shapes)
        self._order = self.addresses.argsort(kind="stable")
