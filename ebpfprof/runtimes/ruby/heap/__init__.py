"""Reads the heap of CRuby 3.1 and 3.4."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ebpfprof.common.text import c_string
from ebpfprof.runtimes.ruby.heap.blocks import Blocks
from ebpfprof.runtimes.ruby.heap.classes import Classes
from ebpfprof.runtimes.ruby.heap.frames import Threads
from ebpfprof.runtimes.ruby.heap.layout import LAYOUTS
from ebpfprof.runtimes.ruby.heap.links import Links
from ebpfprof.runtimes.ruby.heap.machine import Machine
from ebpfprof.runtimes.ruby.heap.roots import ProgramRoots, interpreter_roots
from ebpfprof.runtimes.ruby.heap.walk import Walk
from ebpfprof.worker.snapshot.heap import Heap, Unreadable
from ebpfprof.worker.snapshot.target import Module, Target


@dataclass(kw_only=True)
class RubyHeap(Heap):
    read_link: Callable[[int, int], str | None]

    def link(self, parent: int, child: int) -> str | None:
        return self.read_link(parent, child)


def read_heaps(target: Target, module: Module, native: Sequence[Heap]) -> list[Heap]:
    version = c_string(module.binary.runtimes["ruby"].found["ruby_version"].head[:16])
    if not (layout := LAYOUTS.get(version.rpartition(".")[0])):
        raise Unreadable(f"it is Ruby {version}, and ebpfprof knows {' and '.join(LAYOUTS)}")
    machine, blocks = Machine(target, module, layout), Blocks(native)
    classes, threads = Classes(machine), Threads(machine)
    program = ProgramRoots(machine, classes)
    roots = program.named() + program.of_threads(threads)
    walk = Walk(machine, classes, blocks)
    walk.from_roots(roots)
    addresses, sizes, types = walk.through_pages()
    roots += interpreter_roots(machine, classes, threads, blocks)
    spans, damaged = machine.pages.confirm()
    if damaged:
        target.problems.append(
            f"{damaged} of Ruby's pages of objects are damaged, and were not read."
        )
    if machine.reader.exhausted:
        target.problems.append("Some of Ruby's objects have impossible lengths, and were not read.")
    return [
        RubyHeap(
            name=f"Ruby {version}",
            managed=True,
            spans=spans | machine.transient_heap()[0],
            addresses=addresses,
            sizes=sizes,
            types=types,
            type_table=walk.types.table,
            interior=False,
            edges=walk.found,
            roots=roots,
            hidden=threads.unused_stacks(),
            deferred=np.concatenate([threads.structures, *walk.references.deferred]),
            read_link=Links(machine, classes).link,
        )
    ]
