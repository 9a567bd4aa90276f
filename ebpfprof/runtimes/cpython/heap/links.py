"""Says how one object holds another, in the words of the program."""

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.common.snapshots import Role
from ebpfprof.runtimes.cpython.heap import layout as at
from ebpfprof.runtimes.cpython.heap.frames import Frames
from ebpfprof.runtimes.cpython.heap.interpreter import Interpreter
from ebpfprof.runtimes.cpython.heap.inventory import Inventory
from ebpfprof.runtimes.cpython.heap.listing import MISSING
from ebpfprof.runtimes.cpython.heap.types import NAMESPACE, Kind, Type
from ebpfprof.worker.snapshot.heap import ELEMENT, INNER

_MEMBER = "<qi4xq16x"
_MEMBER_BYTES, _MOST_MEMBERS = 40, 1024
_OBJECT_MEMBERS = 6, 16
_MOST_HEAVY = 1 << 12
_LONGEST_BODY = 1 << 14
_CONTAINERS = Kind.TUPLE, Kind.LIST, Kind.DICT, Kind.SET, Kind.DEQUE
_HOLD_NOTHING_NAMED = Kind.BLOCK, Kind.TABLE


class Links:
    def __init__(self, python: Interpreter, inventory: Inventory) -> None:
        self._python, self._memory, self._inventory = python, python.memory, inventory
        self._attributes: dict[int, dict[int, int]] = {}
        """By object: the name of each of its values."""
        self.heavy: dict[int, None] = python.target.kept.setdefault(__name__, {})
        """The objects that links were asked of, in this snapshot and those before."""
        self._owners: dict[int, int] = {}
        """By the block of a table."""
        self._members: dict[int, dict[int, int]] = {}
        self._labelled: dict[int, tuple[str, dict[int, int]]] = {}
        """The tuples of closures and of default arguments, with the name of each item."""

    def link(self, parent_block: int, child_block: int) -> str | None:
        inventory, types = self._inventory, self._python.types.all
        parent_block = self._owners.get(parent_block, parent_block)
        indexes = inventory.blocks.find(np.array([parent_block, child_block]))
        parent, child = inventory.objects(indexes).tolist()
        number, inner = inventory.blocks.types[indexes].tolist()
        own = types[number]
        self._note_heavy(parent)
        if indexes[1] == MISSING or types[inner].kind in _HOLD_NOTHING_NAMED:
            if indexes[1] != MISSING and types[inner].kind == Kind.TABLE:
                self._owners[child_block] = parent_block
            return INNER
        if own.kind in _HOLD_NOTHING_NAMED:
            return ELEMENT
        if number == NAMESPACE:
            return self._attribute(self._in_dict(parent).get(child))
        if self._memory.word(parent + at.TYPE) != own.address:
            return None
        if own.dict_at and self._memory.word(parent + own.dict_at) == child:
            return INNER
        if child == own.address:
            return ".__class__"
        if parent in self._labelled:
            label, names = self._labelled[parent]
            return self._attribute(names.get(child), label)
        if name := self._in_values(parent, own).get(child):
            return self._attribute(name)
        if own.kind in (Kind.FRAME, Kind.GENERATOR, Kind.COROUTINE):
            if name := self._variable(indexes[:1], own, child):
                return self._attribute(name, ".<locals>")
            return INNER
        offset = self._offset(parent, own, child)
        if own.kind == Kind.FUNCTION and (link := self._of_function(parent, offset)) is not None:
            return link
        if name := self._members_of(own).get(offset):
            return f".{self._memory.text(name)}"
        if own.kind == Kind.CACHE and types[inner].kind == Kind.DICT:
            return ".<lru_cache>"
        if own.kind in _CONTAINERS:
            return INNER if inner == NAMESPACE else ELEMENT
        return INNER if offset or own.role == Role.PLUMBING else None

    def _attribute(self, name: int | None, label: str = "") -> str | None:
        if name is None:
            return None
        text = self._python.names.identifier(name)
        return f"{label}.{text}" if text else ELEMENT

    def _in_dict(self, namespace: int) -> dict[int, int]:
        if namespace not in self._attributes:
            _, keys, values = self._python.containers.entries(np.array([namespace]))
            self._attributes[namespace] = _first_names(keys.tolist(), values.tolist())
        return self._attributes[namespace]

    def _note_heavy(self, parent: int) -> None:
        self.heavy.pop(parent, None)
        self.heavy[parent] = None
        if len(self.heavy) > _MOST_HEAVY:
            del self.heavy[next(iter(self.heavy))]

    def _in_values(self, instance: int, own: Type) -> dict[int, int]:
        python = self._python
        if not (own.inline_values if python.minor >= 13 else own.managed_dict):
            return {}
        if instance not in self._attributes:
            (tables,) = python.containers.of_instances(np.array([instance]))
            values = self._memory.unpack(f"<{tables.counts[0]}q", tables.starts[0])
            shared = self._memory.word(own.address + python.at["shared_keys"])
            keys = python.containers.entries_of_keys(np.array([shared])).keys
            self._attributes[instance] = _first_names(keys.tolist(), list(values))
        return self._attributes[instance]

    def _variable(self, index: I64, own: Type, child: int) -> int | None:
        frames, objects = Frames(self._python), self._inventory.objects(index)
        if own.kind == Kind.FRAME:
            blocks = self._inventory.blocks
            found = frames.of_objects(objects, blocks.addresses[index] + blocks.sizes[index])
        else:
            found = frames.of_generators(objects)
        frame = frames.read(int(found[0]))
        return next((n for n, v in frame.variables.items() if v == child), None) if frame else None

    def _offset(self, parent: int, own: Type, child: int) -> int:
        """Of the field that points to the child, or zero."""
        words = self._memory.unpack(f"<{min(own.size, _LONGEST_BODY) // 8}q", parent)
        return 8 * words.index(child) if child in words else 0

    def _of_function(self, function: int, offset: int) -> str | None:
        memory, names = self._memory, self._python.names
        if offset in (at.FUNCTION_CLOSURE, at.FUNCTION_DEFAULTS):
            code, values = (memory.word(function + each) for each in (at.FUNCTION_CODE, offset))
            variables, items, label = names.variables(code), names.items(values), ".<closure>"
            if offset == at.FUNCTION_DEFAULTS:
                count = memory.u32(code + self._python.at["code_arguments"])
                variables, label = variables[:count], ".<defaults>"
            self._labelled[values] = label, _first_names(variables[-len(items) :], items)
            return INNER
        return {at.FUNCTION_KEYWORD_DEFAULTS: ".__kwdefaults__"}.get(offset)

    def _members_of(self, own: Type) -> dict[int, int]:
        """The C strings that name its slots and those of its bases, by offset."""
        if own.address not in self._members:
            found = self._members[own.address] = dict(
                self._members_of(own.base) if own.base else {}
            )
            for number in range(_MOST_MEMBERS if own.members else 0):
                name, code, offset = self._memory.unpack(
                    _MEMBER, own.members + number * _MEMBER_BYTES
                )
                if not name:
                    break
                if code in _OBJECT_MEMBERS and offset:
                    found.setdefault(offset, name)
        return self._members[own.address]


def _first_names(names: list[int], values: list[int]) -> dict[int, int]:
    return dict(reversed(list(zip(values, names, strict=False))))
