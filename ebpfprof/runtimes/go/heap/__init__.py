"""Reads the heap of a Go program, and its goroutines' stacks."""

from ebpfprof.runtimes.go.heap.reader import Reader
from ebpfprof.worker.snapshot.heap import Heap
from ebpfprof.worker.snapshot.objects import union
from ebpfprof.worker.snapshot.target import Module, Target


def read_heaps(target: Target, module: Module, native: list[Heap]) -> list[Heap]:
    if (key := ("go", module.bias, module.binary)) not in target.kept:
        target.kept[key] = Reader(target.memory, module)
    reader: Reader = target.kept[key]
    return reader.read(target, module, union([heap.spans for heap in native]))
