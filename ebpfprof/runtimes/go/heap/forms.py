"""What an object can be: a value of a type, an array, or a part of a map, channel or closure.

Forms go by their numbers. A form has a claim for each of its words: the form of what that points
to, or one of the negative constants.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import Rows
from ebpfprof.common.snapshots import Role
from ebpfprof.runtimes.go.heap.code import Code
from ebpfprof.runtimes.go.heap.program import Program
from ebpfprof.runtimes.go.heap.types import UNKNOWN, Kind, Type
from ebpfprof.worker.snapshot.heap import ELEMENT, INNER

UNTYPED, NO_POINTER, INTERFACE, CLOSURE = 0, -1, -2, -3
MOST_WORDS = 1 << 12
"""Nothing is known of the words of a type beyond these."""
_NEVER = (1 << 32) - 1
_MOST_FORMS = 1 << 15
_MAP, _CHAN = Type("map", Kind.MAP, 8), Type("chan", Kind.CHAN, 8)
CONTAINER_PARTS = {
    "runtime.hmap": _MAP,
    "maps.Map": _MAP,
    "maps.table": _MAP,
    "runtime.hchan": _CHAN,
}
_COLUMNS = np.dtype(
    [
        ("size", "<i8"),
        ("descriptor", "<i8"),
        ("otherwise", "<i2"),
        ("repeats", "?"),
        ("stretches", "?"),
    ]
)
_COMPOSITE = (Kind.STRUCT, Kind.ARRAY)


class Slot(NamedTuple):
    link: str | None
    claim: int


@dataclass
class Form:
    name: str
    role: Role
    type: Type
    """Of the object, or of its elements."""
    load: Callable[[], dict[int, Slot]]
    repeats: bool = False
    otherwise: int = field(default=UNTYPED, kw_only=True)
    """The form that it has instead, if its first word is no pointer."""

    @cached_property
    def slots(self) -> dict[int, Slot]:
        """By word."""
        return self.load()

    @cached_property
    def claims(self) -> np.ndarray:
        """With a last one for all words beyond."""
        claims = np.full(min(self.type.size // 8, MOST_WORDS) + 1, NO_POINTER, np.int16)
        for word, slot in self.slots.items():
            claims[min(word, len(claims) - 1)] = slot.claim
        claims[-1] = UNTYPED
        return claims

    @property
    def period(self) -> int:
        """The number of words after which its claims come again."""
        return min(max(self.type.size // 8, 1), _NEVER) if self.repeats else _NEVER


class Forms:
    def __init__(self, program: Program, code: Code) -> None:
        self._program, self._code = program, code
        self.all = [Form("", Role.BUILTIN, UNKNOWN, dict)]
        self._numbers: dict[Hashable, int] = {}
        self._dynamic: dict[int, int] = {}
        self._columns = np.zeros(0, _COLUMNS)

    @property
    def columns(self) -> Rows:
        """A row for each form. One that `stretches` may be larger than its type."""
        if new := self.all[len(self._columns) :]:
            # A channel's buffer is a part of it, unless the elements hold pointers.
            channel = self._program.structures.get("runtime.hchan")
            rows = [
                (
                    f.type.size,
                    f.type.descriptor,
                    f.otherwise,
                    f.repeats,
                    f.repeats or f.type is channel,
                )
                for f in new
            ]
            self._columns = np.append(self._columns, np.array(rows, _COLUMNS))
        return self._columns

    def claims_at(self, numbers: np.ndarray, words: np.ndarray) -> np.ndarray:
        """For some words of objects with these forms."""
        present = np.flatnonzero(np.bincount(numbers, minlength=1))
        forms = [self.all[number] for number in present.tolist()]
        lengths = np.array([len(form.claims) for form in forms], np.int64)
        firsts, lasts, periods = np.zeros((3, len(self.all)), np.uint32)
        firsts[present], lasts[present] = lengths.cumsum() - lengths, lengths - 1
        periods[present] = [form.period for form in forms]
        places = firsts[numbers] + np.minimum(words % periods[numbers], lasts[numbers])
        claims: np.ndarray = np.concatenate([self.all[0].claims[:0], *(f.claims for f in forms)])[
            places
        ]
        return claims

    def links_to_itself(self, number: int) -> set[int]:
        form = self.all[number]
        return (
            set() if form.repeats else {n for n, slot in form.slots.items() if slot.claim == number}
        )

    def value(self, of: Type) -> int:
        if of.kind == Kind.ARRAY and not of.own:
            return self.array(of.element)
        if of.name in CONTAINER_PARTS and not of.own:
            return self._part(CONTAINER_PARTS[of.name], of.name)
        role = Role.OWN if of.own else Role.BUILTIN
        if of in self._program.structures.values() or _is_group(of) or _is_node(of):
            role = Role.PLUMBING
        return self._add(of, Form(of.name, role, of, lambda: self._slots(of)))

    def array(self, of: Type) -> int:
        if _is_group(of):
            return self._groups(of)
        role = Role.OWN if of.own else Role.BUILTIN
        if of.kind not in (Kind.SCALAR, *_COMPOSITE):
            role = Role.PLUMBING
        name = "[]byte" if of.name == "uint8" else f"[]{of.name}"
        return self._add((of, "[]"), Form(name, role, of, lambda: self._slots(of, ELEMENT), True))

    def claim(self, pointer: Type) -> int:
        """The form of what a word of this type points to."""
        match pointer.kind:
            case Kind.POINTER:
                return self.value(pointer.element)
            case Kind.SLICE:
                return self.array(pointer.element)
            case Kind.STRING:
                return self._add("string", Form("string", Role.BUILTIN, _BYTE, dict, True))
            case Kind.MAP:
                return self._map(pointer)
            case Kind.CHAN:
                return self._part(pointer, "runtime.hchan", buf=self.array(pointer.element))
        return {Kind.INTERFACE: INTERFACE, Kind.FUNC: CLOSURE}.get(pointer.kind, UNTYPED)

    def in_interface(self, tag: int) -> int:
        """The claim of an interface's second word, by its first."""
        if tag not in self._dynamic and len(self._dynamic) < _MOST_FORMS:
            held = self._program.descriptors.dynamic(tag)
            pointers = list(held.pointers(8)) if held.size == 8 else []
            self._dynamic[tag] = self.claim(pointers[0].type) if pointers else self.value(held)
        return self._dynamic.get(tag, UNTYPED)

    def closure(self, entry: int) -> int:
        if (CLOSURE, entry) in self._numbers:
            return self._numbers[CLOSURE, entry]
        captured, (name,) = (
            self._code.closure(entry),
            self._program.function_names(np.array([entry])),
        )

        return self._add(
            (CLOSURE, entry),
            Form(f"func {name}", Role.BUILTIN, captured, lambda: self._slots(captured)),
        )

    def _add(self, key: Hashable, form: Form) -> int:
        if key not in self._numbers:
            if not form.type.size or len(self.all) >= _MOST_FORMS:
                return UNTYPED
            self._numbers[key] = len(self.all)
            self.all.append(form)
        return self._numbers[key]

    def _slots(self, of: Type, link: str | None = None) -> dict[int, Slot]:
        return {
            offset // 8: Slot(path if link is None else link, self.claim(pointer))
            for path, offset, pointer in of.pointers(8 * MOST_WORDS)
        }

    def _part(self, container: Type, structure: str, **claims: int) -> int:
        """One of the runtime's structures, and the claims of its fields that have no type."""
        layout = self._program.structures.get(structure, UNKNOWN)

        def slots() -> dict[int, Slot]:
            return {
                offset // 8: Slot(INNER if name in claims else None, claims.get(name, UNTYPED))
                for path, offset, _ in layout.pointers(layout.size)
                for name in [path.split(".")[1]]
            }

        role = Role.PLUMBING if structure == "maps.table" else Role.BUILTIN
        return self._add((container, structure), Form(container.name, role, layout, slots))

    def _map(self, of: Type) -> int:
        groups = self._groups(of.element, of.name)
        if "maps.Map" not in self._program.structures:
            return self._part(of, "runtime.hmap", buckets=groups, oldbuckets=groups)
        # A small map has one group in place of its directory of tables.
        slots = {0: Slot(INNER, self._part(of, "maps.table", groups=groups))}
        directory = Form(of.name, Role.PLUMBING, _WORD, lambda: slots, True, otherwise=groups)
        return self._part(of, "maps.Map", dirPtr=self._add((of, "directory"), directory))

    def _groups(self, group: Type, name: str | None = None) -> int:
        def slots() -> dict[int, Slot]:
            found = self._slots(group, ELEMENT)
            if "overflow" in group.offsets:
                found[group.offsets["overflow"] // 8] = Slot(INNER, self._groups(group, name))
            return found

        name = name or "map" + group.name[group.name.find("[") :]
        return self._add((group, "groups"), Form(name, Role.PLUMBING, group, slots, True))


def _is_node(of: Type) -> bool:
    name = of.name.partition(".")[2]
    return of.is_container and (name == "Element" or name[:1].islower())


def _is_group(of: Type) -> bool:
    return of.name.startswith(("map.group[", "map.bucket["))


_BYTE, _WORD = Type("byte", Kind.SCALAR, 1), Type("uintptr", Kind.SCALAR, 8)
