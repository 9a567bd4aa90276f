"""Takes the steps of a snapshot in their order: the roots, the objects, and then their types."""

from functools import partial

import numpy as np

from ebpfprof.common.arrays import I32, I64, Bools
from ebpfprof.runtimes.go.heap import roots, samples
from ebpfprof.runtimes.go.heap.bitmaps import Bitmaps, find_arenas
from ebpfprof.runtimes.go.heap.code import Code
from ebpfprof.runtimes.go.heap.forms import UNTYPED, Forms
from ebpfprof.runtimes.go.heap.frames import Frames
from ebpfprof.runtimes.go.heap.goroutines import Goroutines
from ebpfprof.runtimes.go.heap.graph import Graph
from ebpfprof.runtimes.go.heap.inference import Inference
from ebpfprof.runtimes.go.heap.objects import GoHeap, holding_edges, name_types, stack_heap
from ebpfprof.runtimes.go.heap.program import Program
from ebpfprof.runtimes.go.heap.roots import Pointers, Services, Tier
from ebpfprof.runtimes.go.heap.shapes import Shapes
from ebpfprof.runtimes.go.heap.spans import SpanTable, find_all_spans
from ebpfprof.runtimes.go.heap.variables import Variables
from ebpfprof.worker.snapshot.heap import Heap
from ebpfprof.worker.snapshot.memory import Memory
from ebpfprof.worker.snapshot.spans import Spans
from ebpfprof.worker.snapshot.target import Module, Target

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
        self._frames = Frames(program)
        self._variables = Variables(program, self._code, self._forms, self._frames)
        self._services = Services(self._forms)

    def read(self, target: Target, module: Module, native: Spans) -> list[Heap]:
        program = self._program
        program.descriptors.memory = memory = target.memory
        table = self._read_table()
        goroutines = Goroutines(program, table)
        # A stack may point to a processor at any time, but that does not make the timers its own.
        processors = Spans(
            goroutines.processors, goroutines.processors + program.structures["runtime.p"].size
        )
        into = (table.arenas - table.manual - processors) | native
        variables = self._variables.read(module, goroutines, into)
        stacks = list(self._frames.pointers(goroutines, into))
        bitmaps = Bitmaps(memory, *self._arenas, table)
        graph = Graph(memory, bitmaps, table, self._read_table, native)
        table = graph.table
        self._note_problems(target, table, goroutines)

        on_stacks = np.concatenate([np.zeros(0, np.int32), *(graph.find(v)[0] for _, v in stacks)])
        inference = Inference(program, self._forms, graph, bitmaps)
        reached = self._infer(inference, graph, variables, goroutines, on_stacks)
        waiters, waiting = roots.waiters(graph, goroutines, program.structures["runtime.sudog"])
        of_goroutines = np.append(
            graph.find(np.append(goroutines.everyone, goroutines.processors))[0], waiters
        )
        types, type_table = name_types(graph, self._forms, inference.forms)
        stack_spans = table.manual | Spans(goroutines.lows, goroutines.highs)
        heap = GoHeap(
            name=f"Go {program.version}",
            managed=True,
            # They stay in place. But only Go may keep pointers to them, and this spares the search.
            moves=True,
            spans=table.arenas - stack_spans,
            addresses=table.addresses,
            sizes=graph.sizes,
            types=types,
            type_table=type_table,
            edges=holding_edges(graph, self._forms, inference, of_goroutines),
            roots=[
                self._services.roots(graph, inference.forms, reached),
                *variables.roots(),
                *roots.of_goroutines(goroutines, table.addresses[waiters], waiting),
            ],
            # The collector leaves pointers on the threads' own stacks. C may need them searched.
            hidden=Spans.of() if len(native) else target.stacks,
            samples=samples.of_objects(program, self._code, self._forms, graph, inference.forms),
            graph=graph,
            forms=self._forms,
            shapes=self._shapes,
            inference=inference,
        )
        return [heap, stack_heap(goroutines, table, stack_spans, stacks)]

    def _note_problems(self, target: Target, table: SpanTable, goroutines: Goroutines) -> None:
        for unsound, read, what in (
            (table.unsound, len(table.starts), "spans of Go's heap"),
            (goroutines.unsound, len(goroutines.lows), "goroutines"),
        ):
            if unsound > _TORN_SPANS + read // 100:
                target.problems.append(
                    f"{unsound:,} {what} were corrupt or changing, and were not read."
                )
        if self._program.module_word("next"):
            target.problems.append(
                "Go plugins' variables were not read, so what only they hold counts as garbage."
            )

    def _infer(
        self,
        inference: Inference,
        graph: Graph,
        variables: Pointers,
        goroutines: Goroutines,
        on_stacks: I32,
    ) -> Bools:
        """The surest sources of types come first. Returns the objects that roots gave a type."""
        objects, to_start = graph.find(variables.values)
        claims, lasting = variables.claims, variables.tiers < Tier.GOROUTINES
        for chosen in (lasting, ~lasting):
            inference.spread(objects[chosen], claims[chosen], to_start[chosen])
        for name, addresses in (("g", goroutines.everyone), ("p", goroutines.processors)):
            claim = self._forms.value(self._program.structures[f"runtime.{name}"])
            inference.spread(graph.find(addresses)[0], np.full(len(addresses), claim))
        left: I64 = np.flatnonzero(to_start & inference.lack_shapes(objects))[:_MOST_GUESSED]
        sizes, masks = (each.tolist() for each in inference.shapes_of(objects[left]))
        users = (variables.variables[number].users for number in variables.which[left].tolist())
        guessed = map(self._forms.value, map(self._shapes.used_by, users, sizes, masks))
        inference.spread(objects[left], np.array(list(guessed), np.int16))
        inference.from_themselves(np.unique(np.append(objects, on_stacks)), self._shapes)
        reached: Bools = inference.forms != UNTYPED
        inference.from_the_rest(self._shapes)
        return reached
