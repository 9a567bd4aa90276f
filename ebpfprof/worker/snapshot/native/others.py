"""Says so if the process uses an allocator whose heap cannot be read."""

import re

from ebpfprof.worker.snapshot.heap import Heap
from ebpfprof.worker.snapshot.target import Module, Target

# The names of its libraries, and symbols that it leaves in a program that it is linked into.
_ALLOCATORS = {
    "mimalloc": (re.compile(r"libmimalloc"), ("mi_malloc",)),
    "tcmalloc": (re.compile(r"libtcmalloc"), ("tc_malloc", "TCMallocInternalMalloc")),
    "musl's malloc": (re.compile(r"ld-musl-|libc\.musl-|libc\.so$"), ("__malloc_context",)),
}


def read_heaps(target: Target) -> list[Heap]:
    for name, (library, symbols) in _ALLOCATORS.items():
        loaded = any(library.match(module.name) for module in target.modules)
        if loaded or any(_linked_into(program, symbols) for program in target.modules[:1]):
            target.problems.append(f"The heap of {name} is not read, and is counted under other.")
    return []


def _linked_into(program: Module, symbols: tuple[str, ...]) -> bool:
    """Some programs, such as CPython, have a copy that does not replace malloc."""
    return any(map(program.address_of, symbols)) and program.address_of("malloc") is not None
