"""The loaded classes: their names, the sizes of their objects, and where those have references.

See klass.hpp and instanceKlass.hpp in src/hotspot/share/oops. A class goes by its index here.
"""

import re

import numpy as np

from ebpfprof.common.arrays import I32, I64, Bools, ranges
from ebpfprof.common.snapshots import Role
from ebpfprof.runtimes.hotspot.heap.fields import Field, read_fields, symbols
from ebpfprof.runtimes.hotspot.heap.vm import Vm
from ebpfprof.runtimes.hotspot.names import class_name
from ebpfprof.worker.snapshot.heap import ObjectType, Unreadable

NO_CLASS = 0
THREAD_LOCAL_ENTRY = "java.lang.ThreadLocal$ThreadLocalMap$Entry"
CONTAINER = re.compile(
    r"java\.util\.(concurrent\.)?[\w$]*(List|Map|Set|Queue|Deque|Vector|Hashtable|Properties)\b"
    r"|java\.util\.(Immutable)?Collections\$|java\.lang\.ThreadLocal\$ThreadLocalMap"
)
_STACK_CHUNK = "jdk.internal.vm.StackChunk"
_NODE = re.compile(r"\$(\w*Node|\w*Entry|TreeBin|Index|ThreadLocalMap)(\[\])?$")
_JDK = re.compile(r"(javax?|jdk|sun|com\.sun)\.|(boolean|byte|char|short|int|long|float|double)\[")
_KLASS = {
    "layout": ("Klass._layout_helper", np.int32),
    "name": ("Klass._name", np.int64),
    "super": ("Klass._super", np.int64),
    "mirror": ("Klass._java_mirror", np.int64),
    "vtable": ("Klass._vtable_len", np.int32),
    "itable": ("InstanceKlass._itable_len", np.int32),
    "oop_maps": ("InstanceKlass._nonstatic_oop_map_size", np.uint32),
    "statics": ("InstanceKlass._static_oop_field_count", np.uint16),
    "constants": ("InstanceKlass._constants", np.int64),
}
_LOADER = {
    "next": ("ClassLoaderData._next", np.int64),
    "classes": ("ClassLoaderData._klasses", np.int64),
    "handle": ("ClassLoaderData._class_loader", np.int64),
}
_OOP_MAP = np.dtype([("offset", np.int32), ("count", np.uint32)])
_OBJECT_ARRAY_TAG = -2
_MOST_CLASSES = 1 << 20
_MOST_OOP_MAPS = 256
_MOST_SUPERS = 64
_LARGEST_INSTANCE = 1 << 18
_KLASS_BITS = 7
"""No two classes start within this many bits of address."""

_Fields = dict[tuple[int, str], list[Field]]


class Classes:
    def __init__(self, vm: Vm) -> None:
        self.vm = vm
        addresses, self.loader_handles = _list_classes(vm)
        keys = (addresses - vm.class_base) >> vm.class_shift
        known = (keys > 0) & (keys < 1 << 32)
        self.addresses: I64 = np.append(0, addresses[known])
        self.records = vm.memory.gather(self.addresses, vm.record(_KLASS))
        names = map(class_name, symbols(vm, self.records["name"]))
        self.types = [ObjectType(name, _role(name)) for name in names]
        self._numbers = {each.name: number for number, each in enumerate(self.types)}
        self._earlier_fields: _Fields = vm.target.kept.get(Field, {})
        self._fields: _Fields = {}
        vm.target.kept[Field] = self._fields
        if not self.named("java.lang.Object") or not self.named("java.lang.Class"):
            raise Unreadable("its list of classes cannot be read")

        self._keys = np.append(0, keys[known]).astype(np.uint32)
        self.key_range = int(self._keys[1]), int(self._keys[-1])
        self._key_shift = max(_KLASS_BITS - vm.class_shift, 0)
        places = self._places(self._keys[1:])
        self._by_key = np.zeros(places[-1] + 1, np.int32)
        self._by_key[places] = np.arange(1, len(self._keys))
        self._read_sizes()
        self._read_oop_maps()
        self.direct_buffer = self.named("java.nio.DirectByteBuffer")
        self.address_offset = self.offset_of("java.nio.Buffer", "address")

    def named(self, name: str) -> int:
        return self._numbers.get(name, NO_CLASS)

    def of_keys(self, keys: np.ndarray) -> I32:
        """The class for each compressed class pointer, or `NO_CLASS`."""
        found: I32 = self._by_key.take(self._places(keys), mode="clip")
        found *= self._keys.take(found) == keys
        return found

    def own_fields(self, number: int) -> list[Field]:
        if not self.is_instance[number]:
            return []
        # Another class may take the address of one that has been unloaded.
        key = int(self.addresses[number]), self.types[number].name
        if key not in self._fields:
            self._fields[key] = self._earlier_fields.get(key) or read_fields(self.vm, key[0])
        return self._fields[key]

    def offset_of(self, owner: str, name: str) -> int:
        """Of a field that the class itself declares, or 0."""
        return next((f.offset for f in self.own_fields(self.named(owner)) if f.name == name), 0)

    def field_at(self, number: int, offset: int) -> tuple[str, str] | None:
        """The class that declares the instance field, and the field's name."""
        for _ in range(_MOST_SUPERS):
            for field in self.own_fields(number):
                if field.offset == offset and not field.static:
                    return self.types[number].name, field.name
            number = int(self._supers[number])
        return None

    def extending(self, name: str) -> Bools:
        """The class and its subclasses."""
        flags: Bools = np.arange(len(self.types)) == (self.named(name) or -1)
        for _ in range(_MOST_SUPERS):
            if not (more := flags[self._supers] & ~flags).any():
                break
            flags |= more
        return flags

    def _places(self, keys: np.ndarray) -> np.ndarray:
        places: np.ndarray = keys - self._keys[1] >> self._key_shift
        return places

    def _read_sizes(self) -> None:
        """An object has its base size, and `1 << shift` bytes for each unit of its length."""
        vm, layouts = self.vm, self.records["layout"].astype(np.int64)
        supers = self.addresses.searchsorted(self.records["super"]) % len(self.addresses)
        self._supers = supers * (self.addresses[supers] == self.records["super"])
        arrays = layouts < 0
        self.is_instance: Bools = (layouts > 0) & (layouts < _LARGEST_INSTANCE)
        self.has_elements: Bools = layouts >> 30 == _OBJECT_ARRAY_TAG
        """All that lies beyond the base size is references."""
        self.base_sizes: I64 = np.where(arrays, layouts >> 16 & 0xFF, layouts & ~7)
        self.base_sizes *= arrays | self.is_instance
        self.shifts: I64 = np.where(arrays, layouts & 3, 3)
        self.length_offsets: I64 = arrays * (8 if vm.compact_headers else 12)
        # A class's own object, its mirror, has its size in a field. The static fields come last.
        mirror = self.named("java.lang.Class")
        self.statics_offset = int(self.base_sizes[mirror])
        self.base_sizes[mirror] = 0
        self.length_offsets[mirror] = vm.member(0, "java_lang_Class._oop_size_offset", size=4)
        # A virtual thread's frames are taken for an array of references.
        self.stack_chunk = self.named(_STACK_CHUNK)
        if self.stack_chunk:
            self.length_offsets[self.stack_chunk] = self.offset_of(_STACK_CHUNK, "size")
            self.has_elements[self.stack_chunk] = True

    def _read_oop_maps(self) -> None:
        """They follow the class's two tables of methods."""
        vm, records = self.vm, self.records
        lengths = np.minimum(records["oop_maps"], _MOST_OOP_MAPS).astype(np.int64)
        lengths *= self.is_instance
        words = records["vtable"].astype(np.int64) + records["itable"]
        firsts = (self.addresses + vm.tables.sizes["InstanceKlass"]) // 8 + words
        maps = vm.memory.gather(8 * ranges(firsts, lengths), _OOP_MAP)
        owners, width = np.arange(len(records)).repeat(lengths), vm.oop.itemsize
        starts, counts = maps["offset"].astype(np.int64), maps["count"].astype(np.int64)
        counts *= (starts > 0) & (starts + counts * width <= records["layout"][owners])
        offsets, owners = ranges(starts // width, counts) * width, owners.repeat(counts)

        # The maps leave out the referent. That of a thread-local variable's entry is its name.
        holding = self.extending("java.lang.ref.SoftReference")
        holding |= self.extending("java.lang.ref.FinalReference")
        holding |= self.extending(THREAD_LOCAL_ENTRY)
        self.referent_offset = self.offset_of("java.lang.ref.Reference", "referent")
        owners = np.append(owners, np.flatnonzero(holding))
        offsets = np.append(offsets, np.full(holding.sum(), self.referent_offset))
        self.slot_offsets: I64 = offsets[owners.argsort(kind="stable")]
        self.slot_counts: I64 = np.bincount(owners, minlength=len(records))
        self.first_slots: I64 = self.slot_counts.cumsum() - self.slot_counts


def _list_classes(vm: Vm) -> tuple[I64, I64]:
    """The classes in ascending order, and the handles of their loaders."""
    # Those of the last snapshot are read at once, which is far cheaper than one by one.
    before = vm.target.kept.get(Classes, np.zeros(0, np.int64))
    links = dict(zip(before.tolist(), vm.members(before, "Klass._next_link").tolist(), strict=True))
    layout, link = vm.record(_LOADER), vm.field("Klass._next_link")
    loader = vm.memory.word(vm.field("ClassLoaderDataGraph._head"))
    classes, handles = set[int](), dict[int, int]()
    while loader > 0 and loader not in handles and len(handles) < _MOST_CLASSES:
        record = np.frombuffer(vm.memory.read(loader, layout.itemsize), layout)
        following, each, handles[loader] = record.item()
        while each > 0 and each not in classes and len(classes) < _MOST_CLASSES:
            classes.add(each)
            each = links[each] if each in links else vm.memory.word(each + link)
        loader = following
    found = vm.target.kept[Classes] = np.array(sorted(classes), np.int64)
    return found, np.array(list(handles.values()), np.int64)


def _role(name: str) -> Role:
    if name == "java.lang.Object[]" or (CONTAINER.match(name) and _NODE.search(name)):
        return Role.PLUMBING
    return Role.BUILTIN if _JDK.match(name) else Role.OWN
