"""Go's objects and stacks, as the rest of a snapshot sees them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ebpfprof.common.arrays import I32, I64
from ebpfprof.common.snapshots import Role
from ebpfprof.runtimes.go.heap.bitmaps import LARGEST_SMALL
from ebpfprof.runtimes.go.heap.forms import UNTYPED, Forms
from ebpfprof.runtimes.go.heap.goroutines import Goroutines
from ebpfprof.runtimes.go.heap.graph import Graph
from ebpfprof.runtimes.go.heap.inference import Inference
from ebpfprof.runtimes.go.heap.samples import go_statements
from ebpfprof.runtimes.go.heap.shapes import Shapes
from ebpfprof.runtimes.go.heap.spans import SIZE_CLASSES, SpanTable
from ebpfprof.worker.snapshot.heap import Heap, ObjectType
from ebpfprof.worker.snapshot.objects import slices
from ebpfprof.worker.snapshot.spans import Spans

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
        slot = form.slots.get(int(words[0]) % form.period)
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


def holding_edges(
    graph: Graph, forms: Forms, inference: Inference, of_goroutines: I32
) -> Iterator[tuple[I64, I64]]:
    """Without the pointers that would give an object to the wrong holder.

    A goroutine's structures are its own, and not those of a channel that it waits for. A list holds
    all of its nodes, though a map that has one of them is a shorter way to the rest.
    """
    addresses, apart = graph.table.addresses, np.zeros(len(graph.sizes) + 1, np.bool_)
    apart[of_goroutines] = True
    repeats = forms.columns["repeats"]
    for part in slices(len(addresses)):
        for sources, edges in graph.edges_of(np.flatnonzero(graph.counts[part]) + part.start):
            targets = graph.targets[edges]
            kept = ~apart[targets] & ~(
                inference.listed[targets] & repeats[inference.forms[sources]]
            )
            yield addresses[sources[kept]], addresses[targets[kept]]
    yield from graph.to_native


def stack_heap(
    goroutines: Goroutines, table: SpanTable, spans: Spans, pointers: list[tuple[I64, I64]]
) -> Heap:
    # A stack may have been freed meanwhile, and its pages given to objects.
    own = Spans(table.starts, table.ends).covered(goroutines.lows, goroutines.highs) == 0
    return Heap(
        name="goroutine stacks",
        managed=True,
        moves=True,
        spans=spans,
        addresses=goroutines.lows[own],
        sizes=(goroutines.highs - goroutines.lows)[own],
        types=np.zeros(own.sum(), np.uint8),
        type_table=[ObjectType("goroutine", Role.OWN)],
        interior=False,
        edges=((goroutines.lows[owners], values) for owners, values in pointers),
        samples=list(go_statements(goroutines)),
    )
