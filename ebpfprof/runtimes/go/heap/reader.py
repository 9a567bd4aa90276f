"""Takes the steps of a snapshot in their order: the roots, the objects, and then their types."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ebpfprof.common.arrays import I32, I64
from ebpfprof.common.snapshots import Role
from ebpfprof.runtimes.go.heap import samples
from ebpfprof.runtimes.go.heap.bitmaps import LARGEST_SMALL, Bitmaps, find_arenas
from ebpfprof.runtimes.go.heap.code import Code
from ebpfprof.runtimes.go.heap.forms import UNTYPED, Forms
from ebpfprof.runtimes.go.heap.goroutines import Goroutines
from ebpfprof.runtimes.go.heap.graph import Graph
from ebpfprof.runtimes.go.heap.inference import Inference
from ebpfprof.runtimes.go.heap.objects import GoHeap, name_types
from ebpfprof.runtimes.go.heap.program import Program
from ebpfprof.runtimes.go.heap.shapes import Shapes
from ebpfprof.runtimes.go.heap.spans import SpanTable, find_all_spans, rounded
from ebpfprof.runtimes.go.heap.types import Kind, Type
from ebpfprof.runtimes.go.heap.variables import (
    GOROUTINES,
    LIBRARY_GLOBALS,
    RUNTIME_GLOBALS,
    Variable,
    Variables,
)
from ebpfprof.worker.snapshot.heap import Heap, ObjectType, Rank, Roots
from ebpfprof.worker.snapshot.memory import Memory
from ebpfprof.worker.snapshot.objects import NOWHERE, slices
from ebpfprof.worker.snapshot.spans import Spans
from ebpfprof.worker.snapshot.target import Module, Target

ENDED = "goroutines that have ended"
_FEW_GOROUTINES = 8
"""Those of a statement that has started more are one holder, whatever their variables."""
_MOST_UNWOUND = 64
_MOST_GUESSED = 4096
_TORN_SPANS = 4


class Reader:
    """It lasts from one snapshot of a process to the next."""

    def __init__(self, memory: Memory, module: Module) -> None:
        self._program = program = Program(memory, module)
        all_spans = find_all_spans(program)
        self._read_table = partial(SpanTable, program, all_spans)
        self._arenas = find_arenas(memory, all_spans, self._read_table())
        self._code = Code(program)
        self._forms, self._shapes = Forms(program, self._code), Shapes(program, self._code)
        self._variables = Variables(program, self._code, self._forms)
        self._guesses: dict[tuple[tuple[int, ...], int, int], int] = {}

    def read(self, target: Target, module: Module, native: Spans) -> list[Heap]:
        program = self._program
        program.descriptors.memory = memory = target.memory
        table = self._read_table()
        goroutines = Goroutines(program, table)
        variables, values = self._read_variables(module, goroutines, table.arenas | native)
        stacks = list(goroutines.read_stacks((table.arenas - table.manual) | native))
        bitmaps = Bitmaps(memory, *self._arenas, table)
        graph = Graph(memory, bitmaps, table, self._read_table, native)
        table = graph.table
        self._note_problems(target, table)
        inference = self._infer(graph, bitmaps, goroutines, variables, values)
        waiters, waiting = self._waiters(graph, goroutines)
        roots = [
            *_variable_roots(variables, values),
            self._services(graph, inference, stacks),
            _goroutine_roots(goroutines, table.addresses[waiters], waiting),
            Roots(
                RUNTIME_GLOBALS, [ENDED].__getitem__, 0 * goroutines.everyone, goroutines.everyone
            ),
        ]
        found = list(samples.profiled(program, table))
        found += samples.only_sites(self._code, self._forms, graph, inference.forms, len(found) < 4)
        types, type_table = name_types(graph, self._forms, inference.forms)
        stack_spans = table.manual | Spans(goroutines.lows, goroutines.highs)
        # Only Go may keep pointers to its objects, so `moves` spares the search of other memory.
        heap = GoHeap(
            name=f"Go {program.version}",
            managed=True,
            moves=True,
            spans=table.arenas - stack_spans,
            addresses=table.addresses,
            sizes=graph.sizes,
            types=types,
            type_table=type_table,
            edges=_edges(graph, np.append(graph.find(goroutines.everyone)[0], waiters)),
            roots=roots,
            samples=found,
            graph=graph,
            forms=self._forms,
            shapes=self._shapes,
            inference=inference,
        )
        return [heap, _stack_heap(goroutines, table, stack_spans, stacks)]

    def _read_variables(
        self, module: Module, goroutines: Goroutines, into: Spans
    ) -> tuple[list[Variable], I64]:
        variables, values = self._variables.read_globals(module, into)
        few = np.bincount(goroutines.statement_of)[goroutines.statement_of] <= _FEW_GOROUTINES
        of_runtime = [
            bool(f) and f[0].function.startswith("runtime.") for f in goroutines.statements
        ]
        chosen = np.flatnonzero(few & ~np.array(of_runtime, np.bool_)[goroutines.statement_of])
        oldest = chosen[goroutines.ids[chosen].argsort()][:_MOST_UNWOUND].tolist()
        found = [each for n in oldest for each in self._variables.read_locals(goroutines, n)]
        variables += [variable for variable, _ in found]
        values = np.append(values, np.array([value for _, value in found], np.int64))
        stacks = Spans(goroutines.lows, goroutines.highs)
        wanted = np.flatnonzero(
            (into - stacks).holds(values) & ~np.isin(values, goroutines.everyone)
        )
        return [variables[n] for n in wanted.tolist()], values[wanted]

    def _note_problems(self, target: Target, table: SpanTable) -> None:
        if table.unsound > _TORN_SPANS + len(table.starts) // 100:
            target.problems.append(
                f"{table.unsound:,} spans of Go's heap were corrupt or changing, and were not read."
            )
        if self._program.module_word("next"):
            target.problems.append(
                "Go plugins' variables were not read, so what only they hold counts as garbage."
            )

    def _infer(
        self,
        graph: Graph,
        bitmaps: Bitmaps,
        goroutines: Goroutines,
        variables: list[Variable],
        values: I64,
    ) -> Inference:
        """The surest sources of types come first."""
        inference = Inference(self._program, self._forms, graph, bitmaps)
        objects, to_start = graph.find(np.append(values, goroutines.everyone))
        claims = np.full(len(objects), self._forms.value(self._program.structures["runtime.g"]))
        claims[: len(values)] = [variable.claim for variable in variables]
        inference.spread(objects, claims, to_start)
        inference.from_headers()
        small = (
            (objects != NOWHERE) & graph.scanned[objects] & (graph.sizes[objects] <= LARGEST_SMALL)
        )
        left = np.flatnonzero(
            (small & to_start & (inference.forms[objects] == UNTYPED))[: len(values)]
        )
        left = left[:_MOST_GUESSED]
        columns = (each.tolist() for each in (left, *inference.shapes_of(objects[left])))
        guesses = [
            self._guess(variables[n].users, *shape) for n, *shape in zip(*columns, strict=True)
        ]
        inference.spread(objects[left], np.array(guesses, np.int16), to_start[left])
        inference.from_shapes(self._shapes)
        return inference

    def _guess(self, users: tuple[int, ...], size: int, mask: int) -> int:
        """The one type of this shape that a variable's users allocate, or are methods of."""
        if len(self._guesses) > 4 * _MOST_GUESSED:
            self._guesses.clear()
        if (key := (users, size, mask)) not in self._guesses:
            found = self._shapes.candidates(size, mask)
            if found := [each for each in found if each.own and each.kind == Kind.STRUCT]:
                allocated = {each for pc in users for each in self._code.allocated_in(pc)}
                names = self._program.function_names(np.array(users, np.int64))
                found = [t for t in found if t.descriptor in allocated or _has_method(t, names)]
            self._guesses[key] = self._forms.value(found[0]) if len(found) == 1 else UNTYPED
        return self._guesses[key]

    def _waiters(self, graph: Graph, goroutines: Goroutines) -> tuple[I32, I64]:
        """The `sudog`s in the queues of channels and locks, and their goroutines."""
        size = rounded(np.array(self._program.structures["runtime.sudog"].size))
        likely = np.flatnonzero((graph.sizes == size) & (graph.counts > 0)).astype(np.int32)
        likely = likely[graph.words[graph.firsts[likely]] == 0]
        owners = graph.table.addresses[graph.targets[graph.firsts[likely]]]
        own, order = np.isin(owners, goroutines.structures), goroutines.structures.argsort()
        return likely[own], order[goroutines.structures.searchsorted(owners[own], sorter=order)]

    def _services(self, graph: Graph, inference: Inference, stacks: list[tuple[I64, I64]]) -> Roots:
        """An object on a stack that is the only one of its type goes by the name of the type.

        Many goroutines may share it, and which of them is nearest changes all the time.
        """
        counts, forms = np.bincount(inference.forms), self._forms.all
        single = np.zeros(len(counts), np.bool_)
        for number in np.flatnonzero(counts == 1).tolist():
            single[number] = forms[number].role == Role.OWN and not forms[number].repeats
        found = [np.zeros(0, np.int32)]
        for _, values in stacks:
            objects, _ = graph.find(values)
            found.append(objects[(objects != NOWHERE) & single[inference.forms[objects]]])
        objects = np.unique(np.concatenate(found))
        numbers = inference.forms[objects].astype(np.int64)
        return Roots(
            LIBRARY_GLOBALS, lambda n: forms[n].name, numbers, graph.table.addresses[objects]
        )


def _has_method(owner: Type, functions: list[str]) -> bool:
    package, _, name = owner.name.partition(".")
    return any(f"{package}.(*{name})." in function for function in functions)


def _variable_roots(variables: list[Variable], values: I64) -> Iterator[Roots]:
    numbers: dict[str, int] = {}
    found = np.array([numbers.setdefault(each.name, len(numbers)) for each in variables], np.int64)
    ranks, names = np.array([each.rank for each in variables]), list(numbers)
    for rank in Rank:
        yield Roots(rank, names.__getitem__, found[ranks == rank], values[ranks == rank])


def _goroutine_roots(goroutines: Goroutines, waiters: I64, waiting: I64) -> Roots:
    statements = goroutines.statement_of
    numbers = np.concatenate([statements, statements, statements[waiting]])
    objects = np.concatenate([goroutines.lows, goroutines.structures, waiters])
    return Roots(GOROUTINES, goroutines.holder, numbers, objects)


def _edges(graph: Graph, of_goroutines: I32) -> Iterator[tuple[I64, I64]]:
    """A goroutine's own structures belong to it, and not to a channel that it waits for."""
    addresses, apart = graph.table.addresses, np.zeros(len(graph.sizes) + 1, np.bool_)
    apart[of_goroutines] = True
    for part in slices(len(addresses)):
        for sources, edges in graph.edges_of(np.flatnonzero(graph.counts[part]) + part.start):
            targets = graph.targets[edges]
            kept = ~apart[targets]
            yield addresses[sources[kept]], addresses[targets[kept]]
    yield from graph.to_native


def _stack_heap(
    goroutines: Goroutines, table: SpanTable, spans: Spans, stacks: list[tuple[I64, I64]]
) -> Heap:
    # A stack may have been freed meanwhile, and its pages given to objects.
    own = Spans(table.starts, table.ends).covered(goroutines.lows, goroutines.highs) == 0
    return Heap(
        name="Go's stacks",
        managed=True,
        moves=True,
        spans=spans,
        addresses=goroutines.lows[own],
        sizes=(goroutines.highs - goroutines.lows)[own],
        types=np.zeros(own.sum(), np.uint8),
        type_table=[ObjectType("goroutine", Role.OWN)],
        interior=False,
        edges=((goroutines.lows[owners], values) for owners, values in stacks),
        samples=list(samples.go_statements(goroutines)),
    )
