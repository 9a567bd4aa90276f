"""Finds the variables that hold objects, and gives them names such as `orders.js:pending`.

A variable is a root if there is only one of it: its scope has one context, and that is alive.
The variables of other closures are links on the way from whatever holds the closure.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64, Bools
from ebpfprof.common.snapshots import Role
from ebpfprof.runtimes.node.heap.graph import ObjectGraph
from ebpfprof.runtimes.node.heap.links import Links
from ebpfprof.runtimes.node.heap.text import (
    APPLICATION,
    FIRST_VARIABLE,
    NODE,
    PACKAGE,
    PREVIOUS_SLOT,
    SCOPE_SLOT,
    Text,
    script_named,
)
from ebpfprof.runtimes.node.heap.types import scripts_of
from ebpfprof.worker.snapshot.heap import ELEMENT, ObjectType, Rank, Roots
from ebpfprof.worker.snapshot.objects import NOWHERE

_DEEPEST_SCOPE = 16
# From src/objects/module.tq, property-cell.tq and cell.tq.
_EXTENSION_SLOT, _MODULE_EXPORTS, _CELL_VALUE = 4, 1, 1
_PROPERTY_NAME, _PROPERTY_VALUE = 1, 3
_COMMON_JS_MODULE = ObjectType("Module", Role.BUILTIN)


class _Group(NamedTuple):
    origin: int
    objects: np.ndarray
    name: Callable[[int], str]
    """By the place among `objects`."""


class Variables:
    def __init__(self, graph: ObjectGraph, text: Text, links: Links, alive: Bools) -> None:
        self._graph, self._layout, self._text = graph, graph.layout, text
        self._links, self._alive = links, alive
        self.contexts, self._scripts, self._outermost = self._single_contexts()
        """Those whose variables are roots."""

    def roots(self, global_objects: np.ndarray, types: Sequence[ObjectType]) -> list[Roots]:
        """Of two that are equally near, the application's comes before a package's or Node's."""
        groups = [*self._exported(), *self._in_contexts(), *self._exports(types)]
        groups.append(self._globals(global_objects))
        return [
            Roots(Rank.NAMED, name, numbers, self._graph.addresses[objects[numbers]])
            for _, objects, name in sorted(groups, key=lambda group: group.origin)
            for numbers in [np.flatnonzero(objects != NOWHERE)]
        ]

    def _single_contexts(self) -> tuple[I64, I64, Bools]:
        """With their scripts, the one that was loaded last first: it is imported by the others."""
        graph, layout, text = self._graph, self._layout, self._text
        contexts = np.flatnonzero(layout.is_context(graph.kinds))
        scopes = graph.only(graph.field(contexts, SCOPE_SLOT), "SCOPE_INFO")
        _, places, counts = np.unique(scopes, return_index=True, return_counts=True)
        single = places[counts == 1]
        contexts = contexts[single[(scopes[single] != NOWHERE) & self._alive[contexts[single]]]]
        contexts = np.sort(contexts[graph.kinds[contexts] != layout.type("NATIVE_CONTEXT")])
        scripts = self._scripts_of(contexts)
        above = graph.kinds[graph.field(contexts, PREVIOUS_SLOT)]
        outermost = np.isin(above, [layout.type("NATIVE_CONTEXT"), layout.type("SCRIPT_CONTEXT")])
        described = [text.script(each) for each in scripts.tolist()]
        origins = np.array([each.origin for each in described], np.int64)
        named = np.array([bool(each.name) for each in described], np.bool_)
        # A young context is most likely that of a call which is about to end.
        lasting = (origins == APPLICATION) & ~graph.young.holds(graph.addresses[contexts])
        order = np.lexsort((~outermost, -text.script_ids(scripts)))
        order = order[((outermost | lasting) & named)[order]]
        return contexts[order], scripts[order], outermost[order]

    def _scripts_of(self, contexts: I64) -> I64:
        """A context's script is that of the functions that were made in it, or further inside."""
        graph, layout = self._graph, self._layout
        functions = np.flatnonzero(layout.is_function(graph.kinds))
        # A dead function that has not been swept yet may have lost its script.
        shared = graph.field(functions, layout.slot("JSFunction.shared"))
        functions = functions[scripts_of(graph, shared) != NOWHERE]
        inner = graph.field(functions, layout.slot("JSFunction.context"))
        found, contexts = np.full(len(contexts) + 1, NOWHERE), np.append(contexts, len(graph))
        for _ in range(_DEEPEST_SCOPE):
            inner, firsts = np.unique(inner, return_index=True)
            functions, places = functions[firsts], contexts.searchsorted(inner)
            hit = (contexts[places] == inner) & (found[places] == NOWHERE)
            found[places[hit]] = functions[hit]
            inner = graph.field(inner, PREVIOUS_SLOT)
        return scripts_of(graph, graph.field(found[:-1], layout.slot("JSFunction.shared")))

    def _by_origin(self, scripts: np.ndarray) -> Iterator[tuple[int, I64]]:
        distinct, places = np.unique(scripts, return_inverse=True)
        origins = np.array([self._text.script(each).origin for each in distinct.tolist()])[places]
        return ((each, np.flatnonzero(origins == each)) for each in (APPLICATION, PACKAGE, NODE))

    def _in_contexts(self) -> Iterator[_Group]:
        graph, text = self._graph, self._text
        edges, places = graph.edges_of(self.contexts)
        own = graph.slots[edges] >= FIRST_VARIABLE
        own &= graph.only(graph.children[edges], "SOURCE_TEXT_MODULE") == NOWHERE
        edges, places = edges[own], places[own]

        def name(number: int) -> str:
            context, script = int(self.contexts[places[number]]), int(self._scripts[places[number]])
            variable = text.variable(context, int(graph.slots[edges[number]])).lstrip(".")
            function = ""
            if graph.kinds[context] == self._layout.type("FUNCTION_CONTEXT"):
                function = text.scope_name(int(graph.addresses[graph.child(context, SCOPE_SLOT)]))
            return f"{text.script(script).name}:{function}{function and '.'}{variable or '(scope)'}"

        return self._split(self._scripts[places], graph.children[edges], name)

    def _exported(self) -> Iterator[_Group]:
        """What an ES module exports lies in cells, which a table of the module has by name."""
        graph, text = self._graph, self._text
        modules = graph.only(graph.field(self.contexts, _EXTENSION_SLOT), "SOURCE_TEXT_MODULE")
        tables = graph.field(modules, _MODULE_EXPORTS)
        edges, places = graph.edges_of(tables)
        cells = graph.only(graph.children[edges], "CELL")

        def name(number: int) -> str:
            table, slot = graph.addresses[tables[places[number]]], graph.slots[edges[number]]
            key = text.string(text.slot(int(table), int(slot) - 1))
            return f"{text.script(int(self._scripts[places[number]])).name}:{key or '(scope)'}"

        return self._split(self._scripts[places], graph.field(cells, _CELL_VALUE), name)

    def _split(
        self, scripts: np.ndarray, objects: np.ndarray, name: Callable[[int], str]
    ) -> Iterator[_Group]:
        for origin, own in self._by_origin(scripts):
            yield _Group(origin, objects[own], lambda place, own=own: name(int(own[place])))  # type: ignore[misc]

    def _exports(self, types: Sequence[ObjectType]) -> Iterator[_Group]:
        """`module.exports` of CommonJS."""
        graph, text, links = self._graph, self._text, self._links
        of_modules = np.array([each == _COMMON_JS_MODULE for each in types])
        modules = np.flatnonzero(of_modules[graph.maps] & self._alive[:-1])
        found: list[tuple[int, str, int]] = []
        for number in np.unique(graph.maps[modules]).tolist():
            fields = {text.string(key): index for index, key in links.properties(number)}
            if {"exports", "filename"} <= fields.keys():
                own = modules[graph.maps[modules] == number]
                files, values = (links.values(own, fields[key]) for key in ("filename", "exports"))
                for file, value in zip(files.tolist(), values.tolist(), strict=True):
                    if file != NOWHERE:
                        found.append(
                            (*script_named(text.string(int(graph.addresses[file]))), value)
                        )
        for origin in (APPLICATION, PACKAGE):
            chosen = sorted(each for each in found if each[0] == origin)
            names = [f"{name}:exports" for _, name, _ in chosen]
            yield _Group(
                origin, np.array([each[2] for each in chosen], np.int64), names.__getitem__
            )

    def _globals(self, global_objects: np.ndarray) -> _Group:
        graph, text = self._graph, self._text
        tables = graph.field(global_objects, self._layout.slot("JSGlobalObject.global_dictionary"))
        cells = graph.only(graph.children[graph.edges_of(tables)[0]], "PROPERTY_CELL")

        def name(number: int) -> str:
            key = text.property_name(text.slot(int(graph.addresses[cells[number]]), _PROPERTY_NAME))
            return f"globalThis.{key}" if key else f"globalThis{ELEMENT}"

        return _Group(APPLICATION, graph.field(cells, _PROPERTY_VALUE), name)
