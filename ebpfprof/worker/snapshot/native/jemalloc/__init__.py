"""Reads the heaps of jemalloc. A library may have a copy of its own."""

from functools import partial

from ebpfprof.worker.snapshot.heap import Heap, Unreadable
from ebpfprof.worker.snapshot.native.jemalloc.layout import find_layout
from ebpfprof.worker.snapshot.native.jemalloc.reader import read_heap
from ebpfprof.worker.snapshot.target import Target


def read_heaps(target: Target) -> list[Heap]:
    heaps = []
    for module in target.modules:
        layout = module.binary.remember(__name__, partial(find_layout, module.binary.elf))
        if not layout and module.name.startswith("libjemalloc.so"):
            raise Unreadable("only versions 5.1 to 5.3 with pages of 4 KB are known")
        if layout and (heap := read_heap(target, module, layout)):
            heaps.append(heap)
    return heaps
