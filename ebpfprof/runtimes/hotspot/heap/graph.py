"""The heap that has been read, as the census wants it."""

from collections.abc import Iterator

import numpy as np

from ebpfprof.common.arrays import I64, Bools
from ebpfprof.common.snapshots import Role
from ebpfprof.runtimes.hotspot.heap.batch import Batch, merged
from ebpfprof.runtimes.hotspot.heap.classes import CONTAINER, THREAD_LOCAL_ENTRY, Classes
from ebpfprof.runtimes.hotspot.heap.holders import name_roots
from ebpfprof.runtimes.hotspot.heap.roots import RootValues
from ebpfprof.worker.snapshot.heap import ELEMENT, INNER, Heap
from ebpfprof.worker.snapshot.spans import Spans

_ELEMENT_FIELDS = {"key", "value", "val", "item", "element", "e0", "e1", "k0", "v0", "k", "v"}
_FILTER_SIZE = 1 << 20
_REMEDY = "It is room for new objects, which a lower -Xmx and -Xms would limit."
_G1_REMEDY = "With -XX:G1PeriodicGCInterval=60000, an idle JVM gives back what exceeds -Xms."


class JavaHeap(Heap):
    def __init__(self, classes: Classes, batches: list[Batch], values: RootValues) -> None:
        vm = self._vm = classes.vm
        self._classes = classes
        self._edges = [each for batch in batches for each in batch.edges if len(each.owners)]
        self._lowest = np.array([each.owners.min() for each in self._edges], np.int64)
        self._highest = np.array([each.owners.max() for each in self._edges], np.int64)
        self._buffers = np.concatenate([batch.buffers for batch in batches])
        self._thread_locals = set[tuple[int, int]]()
        addresses, types, sizes = merged(vm, batches)
        super().__init__(
            name=f"HotSpot {vm.version} ({vm.collector})",
            managed=True,
            spans=Spans.of([(vm.start, vm.end)]),
            addresses=addresses,
            sizes=sizes,
            types=types,
            type_table=classes.types,
            interior=False,
            moves=True,
            stacks_searched=True,
            edges=self._holding_edges(values),
        )
        self.roots = name_roots(classes, values, self._types_of) if len(addresses) else []

    def link(self, parent: int, child: int) -> str | None:
        if (parent, child) in self._thread_locals:
            return ELEMENT
        owner, target = self._vm.pack(np.array([parent, child]))
        slots = [
            slot
            for index in np.flatnonzero((self._lowest <= owner) & (owner <= self._highest))
            for edges in [self._edges[index]]
            for slot in edges.slots[(edges.owners == owner) & (edges.targets == target)][:1]
        ]
        if not slots:
            return None
        outer, inner = self._types_of(np.array([parent, child])).tolist()
        if self._classes.has_elements[outer]:
            name, role = self.type_table[inner]
            return INNER if role == Role.PLUMBING and not name.endswith("[]") else ELEMENT
        if (field := self._classes.field_at(outer, 4 * int(min(slots)))) is None:
            return None
        if CONTAINER.match(field[0]):
            return ELEMENT if field[1] in _ELEMENT_FIELDS else INNER
        return f".{field[1]}"

    def remedy(self, free_bytes: int) -> str | None:
        return f"{_REMEDY} {_G1_REMEDY}" if self._vm.collector == "G1" else _REMEDY

    def _types_of(self, addresses: I64) -> I64:
        places = self.addresses.searchsorted(addresses).clip(max=len(self.addresses) - 1)
        types: I64 = self.types[places].astype(np.int64) * (self.addresses[places] == addresses)
        return types

    def _holding_edges(self, values: RootValues) -> Iterator[tuple[I64, I64]]:
        """Threads, classes and loaders lead to everything. They are roots, so none has a holder.

        A thread-local variable holds its values, although it is the threads that point to them.
        """
        vm, classes = self._vm, self._classes
        hubs = np.concatenate([values.threads, values.mirrors, values.loaders])
        is_hub = _Members(vm.pack(hubs[vm.in_heap(hubs)]))
        entries = self.addresses[self.types == classes.named(THREAD_LOCAL_ENTRY)]
        is_entry = _Members(vm.pack(entries))
        key_slot = classes.referent_offset // 4
        value_slot = classes.offset_of(THREAD_LOCAL_ENTRY, "value") // 4
        keys, held = dict[int, int](), dict[int, int]()
        for edges in self._edges:
            owners, targets = vm.unpack(edges.owners), vm.unpack(edges.targets)
            holds = ~is_hub(edges.targets)
            if (of_entry := is_entry(edges.owners)).any():
                for slot, found in ((key_slot, keys), (value_slot, held)):
                    chosen = of_entry & holds & (edges.slots == slot)
                    found.update(
                        zip(owners[chosen].tolist(), targets[chosen].tolist(), strict=True)
                    )
                holds &= ~of_entry | (edges.slots != key_slot)
            yield owners[holds], targets[holds]
        self._thread_locals = {(keys[entry], held[entry]) for entry in keys.keys() & held}
        pairs = np.array(sorted(self._thread_locals), np.int64).reshape(-1, 2)
        yield pairs[:, 0], pairs[:, 1]
        yield self._buffers[:, 0], self._buffers[:, 1]


class _Members:
    """Tests many values for being among a few. A table of their low bits rules most of them out."""

    def __init__(self, members: np.ndarray) -> None:
        self._members = np.sort(members)
        self._filter = np.zeros(_FILTER_SIZE, np.bool_)
        self._filter[members & _FILTER_SIZE - 1] = True

    def __call__(self, values: np.ndarray) -> Bools:
        flags: Bools = self._filter.take(values & _FILTER_SIZE - 1)
        likely = values[flags]
        flags[flags] = self._members.take(self._members.searchsorted(likely), mode="clip") == likely
        return flags
