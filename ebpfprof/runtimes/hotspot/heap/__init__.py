"""Reads the Java heap of HotSpot 17 to 25, under the G1, Parallel and Serial collectors."""

from collections.abc import Sequence

from ebpfprof.runtimes.hotspot.heap.capture import Capture
from ebpfprof.runtimes.hotspot.heap.classes import Classes
from ebpfprof.runtimes.hotspot.heap.graph import JavaHeap
from ebpfprof.runtimes.hotspot.heap.vm import Vm
from ebpfprof.worker.elf.file import BadBinary
from ebpfprof.worker.snapshot.heap import Heap, Unreadable
from ebpfprof.worker.snapshot.target import Module, Target


def read_heaps(target: Target, module: Module, native: Sequence[Heap]) -> list[Heap]:
    try:
        vm = Vm(target, module)
        classes = Classes(vm)
        return [JavaHeap(classes, *Capture(classes).take())]
    except BadBinary as why:
        raise Unreadable(str(why)) from why
