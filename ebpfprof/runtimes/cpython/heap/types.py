"""Recognises type objects, and says how their instances are laid out."""

import sys
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.common.snapshots import Role
from ebpfprof.runtimes.cpython.heap.layout import GC_HEADER, MANAGED_DICT, TYPE, Layout
from ebpfprof.runtimes.cpython.heap.words import read_rows, read_words
from ebpfprof.worker.snapshot.memory import Memory


class Kind(IntEnum):
    """What a type's instances are, as far as it matters here."""

    BLOCK = 0
    """Not an object, and no container's table."""
    TABLE = auto()
    """Not an object. Its owner knows which of its words count."""
    OTHER = auto()
    LEAF = auto()
    STRING = auto()
    TUPLE = auto()
    LIST = auto()
    DICT = auto()
    SET = auto()
    DEQUE = auto()
    BUFFER = auto()
    STREAM = auto()
    TYPE = auto()
    MODULE = auto()
    FUNCTION = auto()
    FRAME = auto()
    GENERATOR = auto()
    COROUTINE = auto()
    CACHE = auto()
    THREAD_LOCAL = auto()


BLOCK, LIST_ITEMS, DICT_KEYS, DICT_VALUES, VALUES, SET_TABLE, DEQUE_BLOCK, BUFFER = range(8)
"""The numbers of the types of blocks that are no objects."""
DEAD, NAMESPACE = 8, 9
"""Those of an object on a free list, and of a dict that holds attributes."""
_TABLES = (
    *("list items", "dict keys", "attribute values", "attribute values", "set table"),
    *("deque block", "buffer", "free"),
)

# By the name of a type in C: its kind, and the offsets of the words that are no references.
_KNOWN: dict[str, tuple[Kind, Any]] = {
    **dict.fromkeys(("int", "float", "complex", "bytes"), (Kind.LEAF, ())),
    "str": (Kind.STRING, ()),
    "tuple": (Kind.TUPLE, ()),
    "list": (Kind.LIST, ()),
    "dict": (Kind.DICT, ()),
    **dict.fromkeys(("set", "frozenset"), (Kind.SET, (48, 56))),
    "collections.deque": (Kind.DEQUE, ()),
    **dict.fromkeys(("bytearray", "array.array"), (Kind.BUFFER, ())),
    **{f"_io.Buffered{each}": (Kind.STREAM, ()) for each in ("Reader", "Writer", "Random")},
    "type": (Kind.TYPE, ()),
    "module": (Kind.MODULE, ()),
    "function": (Kind.FUNCTION, ()),
    "frame": (Kind.FRAME, ()),
    "generator": (Kind.GENERATOR, ()),
    **dict.fromkeys(("coroutine", "async_generator"), (Kind.COROUTINE, ())),
    "functools._lru_cache_wrapper": (Kind.CACHE, (16, 24, 32)),
    "functools._lru_list_elem": (Kind.OTHER, (16, 24, 32)),
    "_thread._local": (Kind.THREAD_LOCAL, ()),
    **{
        f"{module}{name}": (Kind.OTHER, (16, 32, 40, 48))
        for module, names in (
            ("", ("weakref", "weakproxy", "weakcallableproxy")),
            ("weakref.", ("ReferenceType", "ProxyType", "CallableProxyType")),
        )
        for name in names
    },
}
_PLUMBING = {"functools._lru_list_elem", "cell", "hamt_bitmap_node", "hamt_array_node"}
_FREE_LISTED = {
    *("tuple", "list", "dict", "float", "int", "slice", "range", "frame", "method", "MemoryError"),
    *("list_iterator", "tuple_iterator", "range_iterator", "builtin_function_or_method"),
    *("builtin_method", "_contextvars.Context", "Context", "_asyncio.FutureIter"),
    *("async_generator_wrapped_value", "async_generator_asend"),
}
_INLINE_VALUES, _MANAGED_WEAKREF, _MANAGED_DICT = 1 << 2, 1 << 3, 1 << 4
_HEAP_TYPE, _BASE_TYPE, _READY, _HAS_GC, _METATYPE = 1 << 9, 1 << 10, 1 << 12, 1 << 14, 1 << 31
_FIELDS = {
    "type": 8,
    "name": 24,
    "size": 32,
    "item_size": 40,
    "flags": 168,
    "weak_list": 208,
    "members": 240,
    "base": 256,
    "dict": 288,
}
_TYPE = np.dtype(
    {"names": list(_FIELDS), "offsets": list(_FIELDS.values()), "formats": ["i8"] * len(_FIELDS)}
)
_LARGEST_INSTANCE = 1 << 24
_MOST_BASES = 100
_KEY_COUNT = 24
_NAME = "S120"
MASKED_WORDS = 63


@dataclass
class Type:
    name: str
    kind: Kind
    role: Role = Role.PLUMBING
    address: int = 0
    base: "Type | None" = None
    header: int = 0
    """The bytes of a block that lie before the object."""
    size: int = 0
    item_size: int = 0
    fills_block: bool = False
    """It has references after its items."""
    not_owned: int = 0
    """A bit for each of the first words that is no reference, here and in subclasses."""
    ignored: int = 0
    """With the list of weak references, which a subclass in C may have in another place."""
    dict_at: int = 0
    """The offset of the pointer to the instance's dict, if it has a fixed one."""
    managed_dict: bool = False
    inline_values: bool = False
    attributes: int = 0
    """How many names its instances share."""
    members: int = 0
    on_heap: bool = False
    free_listed: bool = False
    """Its dead instances are kept for reuse."""


class Types:
    """Those that have been met so far. Each has a number, which is its index in `all`."""

    def __init__(self, memory: Memory, layout: Layout, likely: I64) -> None:
        """Those of the last snapshot are `likely`. Reading them all at once is cheaper."""
        self._memory, self._layout = memory, layout
        self._metatype = memory.word(layout.code_type + TYPE)
        self.all = [Type("PyMem block", Kind.BLOCK, fills_block=True)]
        self.all += [Type(name, Kind.TABLE) for name in _TABLES]
        self.all.append(Type("dict", Kind.DICT, Role.BUILTIN, header=GC_HEADER, size=48))
        self._numbers = {1 << 62: BLOCK}
        self._sorted = np.array([[1 << 62], [BLOCK]])
        self._columns: dict[str, I64] = {}
        self.numbers(likely)

    def column(self, name: str) -> I64:
        """One attribute of all the types."""
        known = self._columns.get(name, np.zeros(0, np.int64))
        if len(known) < len(self.all):
            new = [getattr(each, name) for each in self.all[len(known) :]]
            known = self._columns[name] = np.append(known, np.array(new, np.int64))
        return known

    def numbers(self, pointers: I64) -> I64:
        """Of the types that they point to. `BLOCK` where there is none."""
        found = self._look_up(pointers)
        if len(unknown := np.flatnonzero(found == BLOCK)):
            self._add(np.unique(pointers[unknown]), _MOST_BASES)
            if len(self._numbers) > self._sorted.shape[1]:
                pairs = np.array([list(self._numbers), list(self._numbers.values())])
                self._sorted = pairs[:, pairs[0].argsort()]
                found[unknown] = self._look_up(pointers[unknown])
        return found

    def of_objects(self, objects: I64) -> I64:
        """As they are now."""
        return self.numbers(read_words(self._memory, objects + TYPE))

    def _look_up(self, pointers: I64) -> I64:
        addresses, numbers = self._sorted
        places = addresses[:-1].searchsorted(pointers)
        return np.where(addresses[places] == pointers, numbers[places], BLOCK)

    def _add(self, addresses: I64, depth: int) -> None:
        memory = self._memory
        rows = read_rows(memory, addresses, _TYPE.itemsize // 8).view(_TYPE)[:, 0]
        sane = (rows["flags"] & _READY > 0) & (rows["flags"] >> 32 == 0)
        for size in ("size", "item_size"):
            sane &= (rows[size] >= 0) & (rows[size] < _LARGEST_INSTANCE)
        addresses, rows = addresses[sane], rows[sane]
        if not len(addresses):
            return
        distinct, places = np.unique(rows["type"], return_inverse=True)
        metatypes = memory.gather(distinct, _TYPE)
        above = memory.gather(metatypes["type"] + TYPE)
        real = ((metatypes["flags"] & _METATYPE > 0) & (above == self._metatype))[places]
        addresses, rows = addresses[real], rows[real]
        # A base must be described before its subclasses.
        if depth and (bases := set(rows["base"].tolist()) - self._numbers.keys() - {0}):
            self._add(np.array(sorted(bases)), depth - 1)
            new = ~np.isin(addresses, list(bases))
            addresses, rows = addresses[new], rows[new]
        names = memory.gather(rows["name"], _NAME).tolist()
        managed = rows["flags"] & _MANAGED_DICT > 0
        shared = read_words(memory, (addresses + self._layout.at["shared_keys"]) * managed)
        counts = read_words(memory, shared + _KEY_COUNT).tolist()
        for address, row, name, count in zip(
            addresses.tolist(), rows.tolist(), names, counts, strict=True
        ):
            if address not in self._numbers:
                self._numbers[address] = len(self.all)
                text = name.partition(b"\0")[0].decode(errors="replace")
                self.all.append(self._describe(address, text, dict(zip(_FIELDS, row, strict=True))))
                self.all[-1].attributes = count

    def _describe(self, address: int, name: str, fields: dict[str, int]) -> Type:
        minor, flags, size = self._layout.minor, fields["flags"], fields["size"]
        base = self.all[self._numbers[fields["base"]]] if fields["base"] in self._numbers else None
        on_heap = bool(flags & _HEAP_TYPE)
        # A class of the program may have the name of a built-in type, but has no dot in it.
        own_name = name if "." in name or not on_heap else ""
        kind, ignored = _KNOWN.get(own_name, (base.kind if base else Kind.OTHER, ()))
        ignored = list(ignored)
        if own_name == "collections.deque":
            ignored += range(24, size, 8)
        elif own_name == "_asyncio.Task" and minor >= 14:
            ignored += size - 16, size - 8  # The list of all tasks does not own them.
        elif own_name == "tuple" and minor >= 14:
            ignored.append(24)
        not_owned = _mask(ignored) | (base.not_owned if base else 0)
        managed_dict = minor >= 11 and bool(flags & _MANAGED_DICT)
        preheader = managed_dict or (minor >= 12 and bool(flags & _MANAGED_WEAKREF))
        has_hidden_items = kind == Kind.TUPLE and not flags & _BASE_TYPE
        return Type(
            name,
            kind,
            Role.PLUMBING if own_name in _PLUMBING else role_in(name.rpartition(".")[0]),
            address,
            base,
            header=GC_HEADER * (bool(flags & _HAS_GC) + preheader),
            size=size,
            item_size=0 if kind in (Kind.TYPE, Kind.LEAF) else fields["item_size"],
            fills_block=has_hidden_items or (fields["dict"] < 0 and not managed_dict),
            not_owned=not_owned,
            ignored=not_owned | _mask([fields["weak_list"]]),
            dict_at=MANAGED_DICT if managed_dict else fields["dict"] * (0 < fields["dict"] < size),
            managed_dict=managed_dict,
            inline_values=minor >= 13 and bool(flags & _INLINE_VALUES),
            members=fields["members"],
            on_heap=on_heap,
            free_listed=own_name in _FREE_LISTED,
        )


def _mask(offsets: list[int]) -> int:
    return sum({1 << offset // 8 for offset in offsets if 0 < offset < 8 * MASKED_WORDS})


def role_in(module: str) -> Role:
    """Of the types that a module defines."""
    standard = (module.partition(".")[0] or "builtins") in sys.stdlib_module_names
    return Role.BUILTIN if standard else Role.OWN
