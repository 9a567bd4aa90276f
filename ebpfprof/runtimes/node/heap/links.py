"""Tells how one object holds another."""

from collections.abc import Iterator

import numpy as np

from ebpfprof.runtimes.node.heap.graph import ObjectGraph
from ebpfprof.runtimes.node.heap.layout import SMI_SHIFT, TAG, Layout
from ebpfprof.runtimes.node.heap.text import Text
from ebpfprof.worker.snapshot.heap import ELEMENT, INNER
from ebpfprof.worker.snapshot.memory import Memory
from ebpfprof.worker.snapshot.objects import NOWHERE

_FIRST_ITEM = 2


class Links:
    """It goes by the pointers as they were read, for young objects have moved since."""

    def __init__(self, memory: Memory, graph: ObjectGraph, text: Text) -> None:
        self._memory, self._graph, self._layout, self._text = memory, graph, graph.layout, text
        self._owners: dict[int, int] = {}
        """Of the property arrays that have been passed."""

    def between(self, parent_address: int, child_address: int) -> str | None:
        graph, layout = self._graph, self._layout
        parent, child = graph.find(np.array([parent_address, child_address])).tolist()
        if child == NOWHERE:
            return INNER  # A buffer's native block.
        edges = slice(*graph.firsts[parent : parent + 2])
        if not len(slots := graph.slots[edges][graph.children[edges] == child]):
            return None
        kind, slot = int(graph.kinds[parent]), int(slots[0])
        if layout.is_context(np.array(kind)):
            name = self._text.variable(parent, slot)
            return f".{name}" if name and not name.startswith(".") else INNER
        if kind == layout.type("PROPERTY_ARRAY") and parent in self._owners:
            owner = self._owners[parent]
            return self._property(owner, len(self._own_slots(owner)) + slot - _FIRST_ITEM, child)
        if kind > layout.type("JS_PROXY") and slot in (own := self._own_slots(parent)):
            return self._property(parent, slot - own.start, child)
        if graph.kinds[child] == layout.type("PROPERTY_ARRAY"):
            self._owners[child] = parent
        if kind < layout["FirstNonstringType"]:
            return None
        return ELEMENT if layout.type("FIXED_ARRAY") <= kind < layout.type("BYTE_ARRAY") else INNER

    def properties(self, number: int) -> Iterator[tuple[int, int]]:
        """The index and the key of each field that the objects of a map have."""
        layout, text, maps = self._layout, self._text, self._graph.map_table
        address, bits = int(maps.addresses[number]), int(maps.fields["bit_field3"][number])
        descriptors = text.slot(address, layout.slot("Map.instance_descriptors"))
        if text.kind(descriptors) != layout.type("DESCRIPTOR_ARRAY"):
            return
        count = _bits(bits, layout, "bit_field3_number_of_own_descriptors")
        start = descriptors - TAG + 8 * layout.slot("DescriptorArray.header_size")
        for key, details, _ in (
            self._memory.array(start, 3 * count, np.int64).reshape(-1, 3).tolist()
        ):
            details >>= SMI_SHIFT
            if _bits(details, layout, "prop_location") == layout["prop_location_Field"]:
                yield _bits(details, layout, "prop_index"), key

    def values(self, objects: np.ndarray, index: int) -> np.ndarray:
        """What objects of one map have in the field with this index."""
        graph, own = self._graph, self._own_slots(int(objects[0]))
        if index < len(own):
            return graph.field(objects, own[index])
        stores = graph.field(objects, self._layout.slot("JSReceiver.raw_properties_or_hash"))
        return graph.field(graph.only(stores, "PROPERTY_ARRAY"), _FIRST_ITEM + index - len(own))

    def _own_slots(self, owner: int) -> range:
        """Those of the properties that lie in the object itself."""
        fields = self._graph.map_table.fields[self._graph.maps[owner]]
        return range(int(fields["first_property"]), int(fields["words"]))

    def _property(self, owner: int, index: int, child: int) -> str | None:
        key = dict(self.properties(int(self._graph.maps[owner]))).get(index)
        if not key or self._continues_list(child, key):
            return None
        return f".{name}" if (name := self._text.property_name(key)) else ELEMENT

    def _continues_list(self, child: int, key: int) -> bool:
        """A ring, such as that of Node's timers, would otherwise be split between its two ends."""
        graph, number = self._graph, int(self._graph.maps[child])
        if graph.kinds[child] != self._layout.type("JS_OBJECT"):
            return False
        indexes = (index for index, own in self.properties(number) if own == key)
        following = (int(self.values(np.array([child]), index)[0]) for index in indexes)
        return any(each != NOWHERE and graph.maps[each] == number for each in following)


def _bits(value: int, layout: Layout, field: str) -> int:
    return (value & layout[f"{field}_mask"]) >> layout[f"{field}_shift"]
