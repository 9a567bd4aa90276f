"""A Go heap as the rest of a snapshot sees it."""

from dataclasses import dataclass

import numpy as np

from ebpfprof.common.snapshots import Role
from ebpfprof.runtimes.go.heap.bitmaps import LARGEST_SMALL
from ebpfprof.runtimes.go.heap.forms import UNTYPED, Forms
from ebpfprof.runtimes.go.heap.graph import Graph
from ebpfprof.runtimes.go.heap.inference import Inference
from ebpfprof.runtimes.go.heap.shapes import Shapes
from ebpfprof.runtimes.go.heap.spans import SIZE_CLASSES
from ebpfprof.worker.snapshot.heap import Heap, ObjectType

_MUCH_FREE = 16 << 20


@dataclass(kw_only=True)
class GoHeap(Heap):
    graph: Graph
    forms: Forms
    shapes: Shapes
    inference: Inference

    def link(self, parent: int, child: int) -> str | None:
        graph = self.graph
        (source, target), _ = graph.find(np.array([parent, child]))
        own = slice(graph.firsts[source], graph.firsts[source] + graph.counts[source])
        words = graph.words[own][graph.targets[own] == target][:1].astype(np.int64)
        if not len(words):
            return None
        if (number := self.inference.forms[source]) == UNTYPED:
            return f".(field {8 * words[0]:#x})" if self._may_be_structure(source) else None
        form = self.forms.all[number]
        slot = form.slots.get(int(form.word_in_element(words)[0]))
        opaque = form.type.name == "runtime.g" or (form.type.is_container and not form.repeats)
        return slot.link if slot and not opaque else None

    def remedy(self, free_bytes: int) -> str | None:
        if free_bytes < _MUCH_FREE:
            return None
        return (
            "Go lets its heap grow by GOGC percent between collections, and gives memory back"
            " slowly: lower GOGC, or set GOMEMLIMIT. Either costs more CPU time."
        )

    def _may_be_structure(self, source: int) -> bool:
        if self.graph.sizes[source] > LARGEST_SMALL:
            return False
        sizes, masks = self.inference.shapes_of(np.array([source]))
        return self.shapes.may_be_structure(int(sizes[0]), int(masks[0]))


def name_types(
    graph: Graph, forms: Forms, of_objects: np.ndarray
) -> tuple[np.ndarray, list[ObjectType]]:
    """Objects of no known form go by their size classes."""
    sizes = [*(f"{size}-byte object" for size in SIZE_CLASSES.tolist()), "large object"]
    names = [f"{size}{suffix}" for size in sizes for suffix in (" without pointers", "")]
    table = [ObjectType(form.name, form.role) for form in forms.all]
    classes = 2 * SIZE_CLASSES.searchsorted(graph.table.sizes) + graph.table.scanned + len(table)
    types = graph.table.of_objects(classes.astype(np.uint16))
    np.copyto(types, of_objects, "unsafe", where=of_objects != UNTYPED)
    return types, table + [ObjectType(name, Role.BUILTIN) for name in names]
