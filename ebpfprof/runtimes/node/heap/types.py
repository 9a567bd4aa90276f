"""Names the types of objects as JavaScript's users know them."""

import numpy as np

from ebpfprof.common.arrays import I32
from ebpfprof.common.snapshots import Role
from ebpfprof.runtimes.node.heap.graph import ObjectGraph
from ebpfprof.runtimes.node.heap.layout import Layout
from ebpfprof.runtimes.node.heap.text import NODE, Text
from ebpfprof.worker.snapshot.heap import ObjectType
from ebpfprof.worker.snapshot.objects import NOWHERE

_HAS_PROTOTYPE_SLOT = 1 << 7
_LONGEST_CHAIN = 8
_PLAIN = ObjectType("Object")
_VALUES = {"HEAP_NUMBER": "number", "BIGINT": "bigint", "SYMBOL": "symbol"}
_STORES = {
    "FIXED_ARRAY": "(elements)",
    "FIXED_DOUBLE_ARRAY": "(elements)",
    "PROPERTY_ARRAY": "(properties)",
    "MAP": "(hidden class)",
}


def types_of_maps(graph: ObjectGraph, text: Text) -> list[ObjectType]:
    """One for each map, so that objects of different shapes are not taken for a linked list."""
    layout, fields = graph.layout, graph.map_table.fields
    used = np.flatnonzero(np.bincount(graph.maps, minlength=len(fields)))
    kinds = fields["kind"][used]
    by_kind = {kind: _builtin(layout, kind) for kind in np.unique(kinds).tolist()}
    table = [_PLAIN] * len(fields)
    for number, kind in zip(used.tolist(), kinds.tolist(), strict=True):
        table[number] = by_kind[kind]

    of_prototype = (
        fields["bit_field3"][used] >> layout["bit_field3_is_dictionary_map_shift"] - 1 & 1
    )
    used = used[
        (kinds > layout.type("JS_PROXY")) & ~layout.is_function(kinds) & (of_prototype == 0)
    ]
    functions = _constructors(graph, graph.find(graph.map_table.addresses[used]))
    shared = graph.field(functions, layout.slot("JSFunction.shared"))
    shared, places = np.unique(graph.only(shared, "SHARED_FUNCTION_INFO"), return_inverse=True)
    names = ["" if each == NOWHERE else text.function_name(each) for each in shared.tolist()]
    origins = [text.script(each).origin for each in scripts_of(graph, shared).tolist()]
    for number, place in zip(used.tolist(), places.tolist(), strict=True):
        if names[place] not in ("", _PLAIN.name):
            role = Role.BUILTIN if origins[place] == NODE else Role.OWN
            table[number] = ObjectType(names[place], role)
    return table


def scripts_of(graph: ObjectGraph, shared: np.ndarray) -> np.ndarray:
    """Of SharedFunctionInfos."""
    return graph.only(graph.field(shared, graph.layout.slot("SharedFunctionInfo.script")), "SCRIPT")


def _constructors(graph: ObjectGraph, maps: I32) -> I32:
    """For each map, the function whose `prototype` is the nearest in its objects' chain."""
    layout, table = graph.layout, graph.map_table
    slot = layout.slot("Map.prototype")
    may_construct = layout.is_function(table.fields["kind"])
    may_construct &= table.fields["bit_field"] & _HAS_PROTOTYPE_SLOT != 0
    functions = np.flatnonzero(may_construct[graph.maps])
    prototypes = graph.field(functions, layout.slot("JSFunction.prototype_or_initial_map"))
    initial = graph.only(prototypes, "MAP") != NOWHERE
    prototypes[initial] = graph.field(prototypes[initial], slot)
    # Of several functions with one prototype, that which it has for its `constructor` is taken.
    stores = graph.field(prototypes, layout.slot("JSReceiver.raw_properties_or_hash"))
    others = np.ones(len(functions), np.bool_)
    for holders in (prototypes, stores):
        distinct, places = np.unique(holders, return_inverse=True)
        edges, owners = graph.edges_of(distinct)
        others &= ~np.isin(places << 32 | functions, owners << 32 | graph.children[edges])
    order = np.lexsort((others, prototypes))
    order = order[prototypes[order] != NOWHERE]
    prototypes, functions = np.append(prototypes[order], len(graph)), np.append(functions[order], 0)
    found = np.full(len(maps), NOWHERE, np.int32)
    for _ in range(_LONGEST_CHAIN):
        above = graph.field(maps, slot)
        places = prototypes.searchsorted(above)
        hit = prototypes[places] == above
        found[hit] = functions[places[hit]]
        further = graph.find(table.addresses[graph.maps[above]])
        maps = np.where(hit | (above == NOWHERE), NOWHERE, further)
    return found


def _builtin(layout: Layout, kind: int) -> ObjectType:
    if kind < layout["FirstNonstringType"]:
        return ObjectType("string")
    if layout.is_function(np.array(kind)) or kind == layout.type("JS_BOUND_FUNCTION"):
        return ObjectType("Function")
    for names, role in ((_VALUES, Role.BUILTIN), (_STORES, Role.PLUMBING)):
        for name, shown in names.items():
            if kind == layout.type(name):
                return ObjectType(shown, role)
    name = layout.class_names.get(kind, "")
    if kind >= layout.type("JS_PROXY"):
        return ObjectType(name.removeprefix("JS") or _PLAIN.name)
    if layout.is_context(np.array(kind)):
        name = "closure variables"
    elif layout.type("FIXED_ARRAY") < kind < layout.type("BYTE_ARRAY"):
        name = "hash table"
    return ObjectType(f"({name or 'internal'})", Role.PLUMBING)
