"""Names objects by their classes."""

import numpy as np

from ebpfprof.common.arrays import I32, I64
from ebpfprof.common.snapshots import Role
from ebpfprof.runtimes.ruby.heap.classes import Classes
from ebpfprof.runtimes.ruby.heap.layout import KIND_MASK, Imemo, Kind
from ebpfprof.runtimes.ruby.heap.machine import Machine
from ebpfprof.runtimes.ruby.heap.pages import Slots
from ebpfprof.worker.snapshot.heap import ObjectType

_IMEMOS: dict[int, str] = {
    Imemo.ENV: "captured variables",
    Imemo.METHOD_ENTRY: "method entry",
    Imemo.ISEQ: "instruction sequence",
    Imemo.CALL_CACHE: "call cache",
    Imemo.CONSTANT_CACHE: "constant cache",
}
_KINDS = {kind.value: kind.name.capitalize() for kind in Kind} | {Kind.ICLASS: "included module"}
_FIRST_IMEMO = KIND_MASK + 1
_MOST_ANCESTORS = 256
_MOST_TYPES = 1 << 15


class Types:
    """An object that has no class, or one that cannot be read, goes by its kind."""

    def __init__(self, machine: Machine, classes: Classes) -> None:
        self._machine, self._classes = machine, classes
        names = [f"internal {_KINDS.get(kind, 'object')}" for kind in range(_FIRST_IMEMO)]
        names += [_IMEMOS.get(kind, "internal object") for kind in range(16)]
        self.table = [ObjectType(name, Role.PLUMBING) for name in names]
        for kind in (Kind.CLASS, Kind.MODULE):
            self.table[kind] = ObjectType(_KINDS[kind])
        self._numbers: dict[tuple[int, bool], int] = {}
        self._of_classes: dict[int, int] = {0: 0}
        self._earlier: dict[tuple[int, int], ObjectType] = machine.kept.get(__name__, {})
        self._remembered = machine.kept[__name__] = dict[tuple[int, int], ObjectType]()

    def of(self, slots: Slots) -> I32:
        """Indexes of `table`."""
        (distinct, places), known = slots.classes, self._of_classes
        if new := [each for each in distinct.tolist() if each not in known]:
            known |= zip(new, self._resolve(np.array(new)).tolist(), strict=True)
        types = np.array([known[each] for each in distinct.tolist()], np.int32)[places]
        if len(known) > _MOST_TYPES:
            self._of_classes = {0: 0}
        rest = slots[without := np.flatnonzero(types == 0)]
        imemo = rest.kinds == Kind.IMEMO
        types[without] = np.where(imemo, _FIRST_IMEMO + rest.imemo_kinds, rest.kinds)
        return types

    def _resolve(self, classes: I64) -> I32:
        """Goes up to the first real class that has a name."""
        machine, types = self._machine, np.zeros(len(classes), np.int32)
        waiting, anonymous = np.arange(len(classes)), np.zeros(len(classes), np.bool_)
        for _ in range(_MOST_ANCESTORS):
            slots = machine.pages.are_slots(classes)
            if not len(waiting := waiting[slots]):
                break
            distinct, places = np.unique(classes[slots], return_inverse=True)
            flags, _, parents = machine.reader.structs(distinct, 3).T
            is_class = flags & KIND_MASK == Kind.CLASS
            real = is_class & (flags & machine.layout.singleton == 0)
            paths = np.zeros(len(distinct), np.int64)
            paths[real] = self._classes.paths(distinct[real])
            named = paths[places] != 0
            keys, of_keys = np.unique(
                2 * places[named] + anonymous[waiting[named]], return_inverse=True
            )
            rows = np.column_stack([distinct[keys // 2], paths[keys // 2], keys % 2]).tolist()
            found = [self._number(of, path, bool(flag)) for of, path, flag in rows]
            types[waiting[named]] = np.array(found, np.int32)[of_keys]
            anonymous[waiting] |= real[places]
            parents[(paths != 0) | ~(is_class | (flags & KIND_MASK == Kind.ICLASS))] = 0
            classes = parents[places]
        return types

    def _number(self, of: int, path: int, anonymous: bool) -> int:
        if (key := (of, anonymous)) not in self._numbers:
            if not (found := self._named(of, path)).name or len(self.table) >= _MOST_TYPES:
                return 0
            self._numbers[key] = len(self.table)
            self.table.append(
                ObjectType(f"anonymous {found.name}", Role.OWN) if anonymous else found
            )
        return self._numbers[key]

    def _named(self, of: int, path: int) -> ObjectType:
        """A class that is still at the same address with the same String has kept its name."""
        if not (found := self._earlier.get((of, path))):
            role = Role.BUILTIN if self._classes.is_standard(of) else Role.OWN
            found = ObjectType(self._machine.symbols.text(path) or "", role)
        self._remembered[of, path] = found
        return found
