"""Reads the heap of CPython 3.10 to 3.14."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ebpfprof.common.arrays import I64, Bools
from ebpfprof.common.snapshots import Role
from ebpfprof.runtimes.cpython.heap.frames import Frames
from ebpfprof.runtimes.cpython.heap.interpreter import GENERATION_BYTES, GENERATIONS, Interpreter
from ebpfprof.runtimes.cpython.heap.inventory import Inventory
from ebpfprof.runtimes.cpython.heap.layout import TYPE_DICT
from ebpfprof.runtimes.cpython.heap.links import Links
from ebpfprof.runtimes.cpython.heap.listing import MISSING
from ebpfprof.runtimes.cpython.heap.lost import find_leaked
from ebpfprof.runtimes.cpython.heap.references import References
from ebpfprof.runtimes.cpython.heap.roots import Globals, Locals
from ebpfprof.runtimes.cpython.heap.types import Kind, Types, role_in
from ebpfprof.runtimes.cpython.heap.words import read_words
from ebpfprof.worker.snapshot.heap import Heap, ObjectType, Roots, Unreadable
from ebpfprof.worker.snapshot.spans import Spans
from ebpfprof.worker.snapshot.target import Module, Target


@dataclass(kw_only=True)
class PythonHeap(Heap):
    python: Interpreter
    inventory: Inventory
    references: References
    links: Links

    def link(self, parent: int, child: int) -> str | None:
        return self.links.link(parent, child)

    def leaked(self, unreached: I64, pointers: I64) -> Bools:
        own = self.references.to_themselves
        return find_leaked(self.python, self.inventory, unreached, pointers, own)


def read_heaps(target: Target, module: Module, native: Sequence[Heap]) -> list[Heap]:
    python = Interpreter(target, module)
    inventory = Inventory(python, native)
    _check(python, inventory)
    modules = Globals(python)
    variables = Locals(python, inventory, modules)
    links = Links(python, inventory)
    heavy = np.array(sorted(links.heavy), np.int64)
    references = References(python, inventory, modules.classes, variables.rooted, heavy)
    # These are searched without knowing which of their words are stale.
    frames, unknown = Frames(python), inventory.objects(inventory.of_kind(Kind.BLOCK))
    roots = modules.roots(), modules.code(), *variables.roots()
    list_heads = python.generations, python.generations + GENERATIONS * GENERATION_BYTES
    heap = PythonHeap(
        name=f"CPython 3.{python.minor}",
        managed=True,
        spans=inventory.spans,
        addresses=inventory.blocks.addresses,
        sizes=inventory.blocks.sizes,
        types=inventory.blocks.types,
        roots=[_without_static(python, each) for each in roots],
        type_table=_type_table(python),
        edges=references.edges(),
        hidden=frames.unused_stacks() | Spans.of([list_heads]),
        deferred=np.concatenate([unknown, [python.state, *frames.threads()]]),
        python=python,
        inventory=inventory,
        references=references,
        links=links,
    )
    target.kept[Types] = python.types.column("address")
    return [heap]


def _without_static(python: Interpreter, roots: Roots) -> Roots:
    """Built-in types and frozen code lie in the binary, and must not be taken for new blocks."""
    kept = ~python.is_static(roots.objects)
    return roots._replace(numbers=roots.numbers[kept], objects=roots.objects[kept])


def _check(python: Interpreter, inventory: Inventory) -> None:
    """`sys.modules` must be among the objects."""
    found = inventory.blocks.find(np.array([python.modules]))
    if found[0] == MISSING or python.types.all[inventory.blocks.types[found[0]]].kind != Kind.DICT:
        raise Unreadable("it uses an allocator that ebpfprof does not know, such as that of -X dev")


def _type_table(python: Interpreter) -> list[ObjectType]:
    """The name of a class that is written in Python does not say which module it is from."""
    types, kept = python.types.all, python.target.kept
    classes = [(each.address, each.name) for each in types if each.on_heap and "." not in each.name]
    before: dict[tuple[int, str], Role] = kept.get(__name__, {})
    new = [each for each in classes if each not in before]
    dicts = read_words(
        python.memory, np.array([address for address, _ in new], np.int64) + TYPE_DICT
    )
    homes = python.names.look_up(python.containers.entries(dicts), len(new), "__module__").tolist()
    of_homes = {home: role_in(python.names.text(home) or "__main__") for home in set(homes)}
    before |= {each: of_homes[home] for each, home in zip(new, homes, strict=True)}
    roles = kept[__name__] = {each: before[each] for each in classes}
    return [
        ObjectType(each.name, roles.get((each.address, each.name), each.role)) for each in types
    ]
