"""Reads the heap of glibc's malloc."""

import re
from functools import partial

from ebpfprof.worker.snapshot.heap import Heap
from ebpfprof.worker.snapshot.native.glibc.arenas import find_arenas
from ebpfprof.worker.snapshot.native.glibc.layout import find_layout
from ebpfprof.worker.snapshot.native.glibc.reader import Reader
from ebpfprof.worker.snapshot.target import Target

_LIBC = re.compile(r"libc[.-]")


def read_heaps(target: Target) -> list[Heap]:
    """Without a C library among the modules, the program may have been linked statically."""
    libraries = [module for module in target.modules if _LIBC.match(module.name)]
    for module in libraries or target.modules[:1]:
        layout = module.binary.remember(__name__, partial(find_layout, module.binary.elf))
        if layout and (arenas := find_arenas(target.memory, layout, module.bias)):
            heap = Reader(target, layout, module, arenas).read()
            return [heap] if len(heap.spans) else []
    return []
