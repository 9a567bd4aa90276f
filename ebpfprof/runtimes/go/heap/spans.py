"""The runtime's spans, and the objects that are allocated in them. See runtime/mheap.go."""

from functools import cached_property

import numpy as np

from ebpfprof.common.arrays import I32, I64, U8, Bools, batches, ranges
from ebpfprof.runtimes.go.heap.program import Program
from ebpfprof.worker.snapshot.heap import Unreadable
from ebpfprof.worker.snapshot.objects import NOWHERE
from ebpfprof.worker.snapshot.spans import Spans

PAGE, ARENA = 1 << 13, 1 << 26
# fmt: off
SIZE_CLASSES = np.array([
    0, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240, 256, 288, 320,
    352, 384, 416, 448, 480, 512, 576, 640, 704, 768, 896, 1024, 1152, 1280, 1408, 1536, 1792, 2048,
    2304, 2688, 3072, 3200, 3456, 4096, 4864, 5376, 6144, 6528, 6784, 6912, 8192, 9472, 9728, 10240,
    10880, 12288, 13568, 14336, 16384, 18432, 19072, 20480, 21760, 24576, 27264, 28672, 32768,
])
# fmt: on
_IN_USE, _MANUAL = 1, 2
_FIELDS = (
    *("startAddr", "npages", "freeindex", "nelems", "allocBits", "sweepgen", "spanclass"),
    *("state", "elemsize", "specials"),
)
_FIRST_CAPACITY = 8192
_MOST_SPANS = 1 << 25
_MOST_SLOTS = PAGE // 8
_ONES = np.array([bin(byte).count("1") for byte in range(256)], np.uint8)
_LOWEST = np.array([(1 << count) - 1 for count in range(9)], np.uint8)


def rounded(sizes: I64) -> I64:
    """What the allocator gives for requests of these sizes."""
    small = SIZE_CLASSES.take(SIZE_CLASSES.searchsorted(sizes), mode="clip")
    return np.where(sizes <= SIZE_CLASSES[-1], small, sizes + -sizes % PAGE)


def find_all_spans(program: Program) -> int:
    """The address of `mheap_.allspans`. Its first spans were cut from one chunk, in a row."""
    addresses, arrays, _, room = program.slices()
    likely = (arrays % 4096 == 0) & (room >= _FIRST_CAPACITY)
    firsts = program.memory.gather(arrays[likely], "2<i8,").view(np.int64).reshape(-1, 2)
    found = addresses[likely][
        firsts[:, 1] - firsts[:, 0] == program.structures["runtime.mspan"].size
    ]
    if len(found) != 1:
        raise Unreadable("its list of spans was not found")
    return int(found[0])


class SpanTable:
    """The spans that are in use, in the order of their addresses. Objects go by their indexes."""

    def __init__(self, program: Program, all_spans: int) -> None:
        self._memory = memory = program.memory
        array, count = memory.unpack("<2q", all_spans)
        if not 0 < count <= _MOST_SPANS or not memory.region_at(array + 8 * count - 1):
            raise Unreadable("its list of spans is corrupt")
        typed = ["largeType"] * ("largeType" in program.structures["runtime.mspan"].offsets)
        layout = program.layout("runtime.mspan", *_FIELDS, *typed)
        records = memory.array(array, count, np.int64)
        rows = memory.gather(records, layout)
        starts, pages = rows["startAddr"], rows["npages"]
        mapped = Spans.of(r[:2] for r in memory.regions if r.anonymous or "[anon" in r.path)
        placed = (starts > 0) & (starts % PAGE == 0) & (pages > 0) & (pages < 1 << 28)
        placed &= mapped.covered(starts, starts + pages * PAGE) == pages * PAGE
        manual = placed & (rows["state"] == _MANUAL)
        self.manual = Spans(starts[manual], starts[manual] + pages[manual] * PAGE)
        """Stacks, and the collector's buffers."""
        chosen = np.flatnonzero(placed & (rows["state"] == _IN_USE) & _consistent(rows))
        chosen = chosen[starts[chosen].argsort()]
        ends = starts[chosen] + pages[chosen] * PAGE
        apart = np.append(ends[:-1] <= starts[chosen[1:]], True)[: len(chosen)]
        chosen, self.ends = chosen[apart], ends[apart]
        if not len(chosen):
            raise Unreadable("none of its spans makes sense")
        idle = (rows["state"] == 0) & (records > 0)
        self.unsound = int(count - len(chosen) - manual.sum() - idle.sum())
        """Spans that are corrupt, or that changed as they were read."""
        self.records: I64 = records[chosen]
        self._rows = rows = rows[chosen]
        self.starts, self.sizes, self.specials = map(
            self._column, ("startAddr", "elemsize", "specials")
        )
        self.slots = self._column("nelems")
        self.scanned: Bools = rows["spanclass"] & 1 == 0
        self.large: Bools = rows["spanclass"] < 2
        self.large_types = self._column("largeType") if typed else np.zeros_like(self.starts)
        self.large_types *= self.large & self.scanned  # Others keep that of an earlier span.
        self._first_bytes = np.append(0, ((self.slots + 7) // 8).cumsum())
        self._allocated, self._recent = self._read_bitmaps()

    @cached_property
    def arenas(self) -> Spans:
        used = Spans(self.starts, self.ends) | self.manual
        return Spans(used.starts - used.starts % ARENA, used.ends + -used.ends % ARENA)

    @cached_property
    def counts(self) -> I64:
        """Of each span's objects."""
        counts: I64 = np.diff(self._before[self._first_bytes]).astype(np.int64)
        return counts

    @cached_property
    def addresses(self) -> I64:
        addresses = np.empty(self._before[-1], np.int64)
        for part in batches(self.slots):
            first, last = self._first_bytes[[part.start, part.stop]]
            bits = np.unpackbits(self._allocated[first:last], bitorder="little").view(np.bool_)
            sizes, counts = self.sizes[part], self.counts[part]
            origins = self.starts[part] - 8 * (self._first_bytes[part] - first) * sizes
            found = np.flatnonzero(bits) * sizes.repeat(counts) + origins.repeat(counts)
            addresses[self._before[first] : self._before[last]] = found
        return addresses

    def of_objects(self, of_spans: np.ndarray) -> np.ndarray:
        """Turns a value for each span into one for each object."""
        return of_spans.repeat(self.counts)

    def span_at(self, addresses: I64) -> I64:
        """The span that holds each address, if any does."""
        return np.maximum(self.starts.searchsorted(addresses, "right") - 1, 0)

    def find(self, pointers: I64) -> tuple[I32, I64]:
        """The object that each points into, or `NOWHERE`, and how far into it."""
        spans = self.span_at(pointers)
        slots, offsets = np.divmod(pointers - self.starts[spans], self.sizes[spans])
        inside = (slots >= 0) & (slots < self.slots[spans])
        places = self._first_bytes[spans] + (slots >> 3) * inside
        octets, bits = self._allocated[places], (slots & 7).astype(np.uint8)
        found = self._before[places] + _ONES[octets & _LOWEST[bits]]
        found[~inside | (octets >> bits & 1 == 0)] = NOWHERE
        return found, offsets

    def newer_than(self, older: "SpanTable") -> Bools:
        """The objects that were allocated after another table was read."""
        same = older.span_at(self.starts)
        kept = (older.starts[same] == self.starts) & (older.slots[same] == self.slots)
        for name in ("spanclass", "npages"):
            kept &= older._rows[name][same] == self._rows[name]
        swept = older._sweeps[same] != self._sweeps
        lengths = np.diff(self._first_bytes)
        places = ranges(older._first_bytes[same], lengths)
        before = older._allocated.take(places, mode="clip") * kept.repeat(lengths)
        newer = ~before | self._recent * swept.repeat(lengths)
        allocated = np.unpackbits(self._allocated, bitorder="little").view(np.bool_)
        flags: Bools = np.unpackbits(newer, bitorder="little").view(np.bool_)[allocated]
        return flags

    @cached_property
    def _before(self) -> I32:
        """The number of objects before each byte of the bitmap."""
        return np.append(np.int32(0), _ONES[self._allocated].cumsum(dtype=np.int32))

    @property
    def _sweeps(self) -> I64:
        """A span that a processor allocates from has 3 added to its generation."""
        generations = self._column("sweepgen")
        return generations - 3 * (generations & 1)

    def _column(self, name: str) -> I64:
        return np.array(self._rows[name], np.int64)

    def _read_bitmaps(self) -> tuple[U8, U8]:
        """The slots that are allocated, and those of them that were free after the last sweep."""
        allocated, recent = np.empty((2, self._first_bytes[-1]), np.uint8)
        lengths, free = np.diff(self._first_bytes), self._column("freeindex")
        for part in batches(np.full(len(lengths), _MOST_SLOTS // 8), 1 << 20):
            counts = lengths[part]
            rows = self._memory.gather(self._rows["allocBits"][part], f"V{_MOST_SLOTS // 8}")
            places = ranges(np.zeros_like(counts), counts)
            marked = rows.view(np.uint8)[ranges(np.arange(len(counts)) * rows.itemsize, counts)]
            passed, real = (
                _LOWEST[(limit[part].repeat(counts) - 8 * places).clip(0, 8)]
                for limit in (free, self.slots)
            )
            own = slice(*self._first_bytes[[part.start, part.stop]])
            allocated[own], recent[own] = (marked | passed) & real, passed & ~marked
        return allocated, recent


def _consistent(rows: np.ndarray) -> Bools:
    classes, room = rows["spanclass"] >> 1, rows["npages"] * PAGE
    sizes = np.where(classes == 0, room, SIZE_CLASSES.take(classes, mode="clip"))
    slots, free = rows["nelems"].astype(np.int64), rows["freeindex"].astype(np.int64)
    counted = (slots > 0) & (slots <= _MOST_SLOTS) & (free >= 0) & (free <= slots)
    sound: Bools = counted & (rows["elemsize"] == sizes) & (slots * sizes <= room)
    return sound
