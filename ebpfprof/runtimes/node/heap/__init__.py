"""Reads the heap of each of V8's isolates: the main thread's, and those of worker threads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.runtimes.node.heap.capture import Capture, Moved
from ebpfprof.runtimes.node.heap.graph import ObjectGraph
from ebpfprof.runtimes.node.heap.handles import Handles
from ebpfprof.runtimes.node.heap.layout import Layout, is_pointer
from ebpfprof.runtimes.node.heap.links import Links
from ebpfprof.runtimes.node.heap.maps import Maps
from ebpfprof.runtimes.node.heap.native import native_edges
from ebpfprof.runtimes.node.heap.pages import PAGE_BYTES, Page, PageFinder
from ebpfprof.runtimes.node.heap.roots import Variables
from ebpfprof.runtimes.node.heap.text import Text
from ebpfprof.runtimes.node.heap.types import types_of_maps
from ebpfprof.worker.snapshot.heap import Heap, Rank, Roots, Unreadable
from ebpfprof.worker.snapshot.objects import NOWHERE
from ebpfprof.worker.snapshot.readers import isolated
from ebpfprof.worker.snapshot.spans import Spans
from ebpfprof.worker.snapshot.target import Module, Target

_ATTEMPTS = 5
_FILLING_PAGES = 4
"""Each space has an area that it is allocating from, which holds no objects yet."""
_LEAST_DAMAGE = 0.01
_RUNTIME_ROOTS = ("V8's code and hidden classes", "Node's handles", "V8's own objects")
_CODE = ("MAP", "SHARED_FUNCTION_INFO", "FEEDBACK_CELL", "CODE", "SCOPE_INFO")


@dataclass(kw_only=True)
class V8Heap(Heap):
    links: Links
    young: Spans
    """The resident memory of the young generation."""

    def link(self, parent: int, child: int) -> str | None:
        return self.links.between(parent, child)

    def remedy(self, free_bytes: int) -> str | None:
        if 2 * self.young.size >= free_bytes:
            return (
                "Most of it is V8's young generation. A lower `--max-semi-space-size` (in MB) "
                "makes that smaller, at the cost of more collections."
            )
        return (
            "V8 frees old objects only in a full collection. A lower `--max-old-space-size` (in "
            "MB) makes it run those sooner."
        )


def read_heaps(target: Target, module: Module, native: Sequence[Heap]) -> list[Heap]:
    layout = module.binary.remember(Layout, partial(Layout, module.binary))
    finder = PageFinder(target.memory, layout)
    pages = finder.all()
    # Other memory may look like a page's header, but then no Heap has its space.
    spaces = {heap: finder.spaces(heap) for heap in {page.heap for page in pages}}
    if not (isolates := sorted({page.heap for page in pages if page.owner in spaces[page.heap]})):
        raise Unreadable("none of its pages was found")
    if len(isolates) == 1:
        return [_read_isolate(target, layout, native, isolates[0], pages)]
    heaps: list[Heap] = []
    for isolate in isolates:
        with isolated(target, "The heap of one of Node's threads was not read"):
            heaps.append(_read_isolate(target, layout, native, isolate, pages))
    if not heaps:
        raise Unreadable("no thread's could be read")
    return heaps


def _read_isolate(
    target: Target, layout: Layout, native: Sequence[Heap], address: int, pages: list[Page]
) -> Heap:
    memory = target.memory
    handles = Handles(memory, address)
    for _ in range(_ATTEMPTS):
        capture = Capture(memory, layout, Maps(memory, layout), handles)
        try:
            capture.read(pages)
            damaged, graph = _damaged(capture), ObjectGraph(capture, layout)
        except Moved:
            pages = PageFinder(memory, layout).all()
            continue
        if damaged:
            target.problems.append(
                f"{damaged:.0%} of Node's heap is damaged and was not read, so what that part "
                "holds counts as garbage."
            )
        return _heap(target, capture, graph, native)
    raise Unreadable("a full collection moved its objects during every attempt to read them")


def _damaged(capture: Capture) -> float:
    """The share of the old pages that V8 counts as allocated, but that holds no objects."""
    old = [each for each in capture.contents.values() if not each.page.young]
    missing = sorted(
        max(0, min(each.unexplained, each.page.allocated - int(each.sizes.sum()))) for each in old
    )
    size = sum(each.page.size for each in old)
    beyond = sum(missing) - sum(min(each, PAGE_BYTES) for each in missing[-_FILLING_PAGES:])
    if 2 * beyond >= size or not any(len(each.maps) for each in old):
        raise Unreadable("most of its pages do not hold objects as this version lays them out")
    return sum(missing) / size if beyond > _LEAST_DAMAGE * size else 0


def _heap(target: Target, capture: Capture, graph: ObjectGraph, native: Sequence[Heap]) -> Heap:
    memory, layout = target.memory, graph.layout
    text = Text(memory, graph, target.kept.setdefault(Text, {}))
    links, types = Links(memory, graph, text), types_of_maps(graph, text)

    handles, table = map(graph.find, capture.roots)
    maps = graph.find(capture.maps.addresses[list(capture.walker.common_maps)])
    # From V8 13 functions reach their code through a table outside the heap.
    roots: list[np.ndarray] = [
        handles,
        table,
        maps,
        graph.of_kind("CODE"),
        *map(graph.find, _on_stacks(target)),
    ]
    alive = graph.reached_from(np.concatenate(roots))

    realms = graph.only(handles, "NATIVE_CONTEXT")
    members = graph.children[graph.edges_of(realms)[0]]
    global_objects = np.unique(graph.only(members, "JS_GLOBAL_OBJECT"))
    variables = Variables(graph, text, links, alive)
    named = variables.roots(global_objects, types)

    # Every object leads to these. They are nobody's, or the nearest variable would get them all.
    is_code = np.isin(graph.kinds, [layout.type(name) for name in _CODE], kind="table")
    code = np.flatnonzero(is_code & alive)
    shared = np.concatenate([realms, global_objects, variables.contexts])
    owned = alive & ~is_code
    owned[shared] = False
    groups = [each[each != NOWHERE] for each in (code, handles, np.append(table, shared))]
    numbers = np.arange(len(groups)).repeat(list(map(len, groups)))
    objects = graph.addresses[np.concatenate(groups)]
    externals = np.concatenate(capture.walker.externals)
    return V8Heap(
        name=layout.name,
        managed=True,
        spans=Spans.of((page.address, page.address + page.size) for page in capture.pages),
        addresses=graph.addresses,
        sizes=graph.sizes,
        types=graph.maps,
        type_table=types,
        interior=False,
        moves=True,
        edges=chain(graph.edges(alive, owned), [native_edges(memory, graph, externals, native)]),
        roots=[*named, Roots(Rank.RUNTIME, _RUNTIME_ROOTS.__getitem__, numbers, objects)],
        links=links,
        young=graph.young & memory.residency.anonymous,
    )


def _on_stacks(target: Target) -> Iterator[I64]:
    memory = target.memory
    for _, words in memory.pieces(target.stacks_in_use & memory.residency.anonymous):
        yield words[is_pointer(words)]
