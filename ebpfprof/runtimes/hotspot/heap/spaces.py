"""The parts of the heap that are in use, and the counts that tell whether objects have moved."""

from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.runtimes.hotspot.heap.classes import Classes
from ebpfprof.runtimes.hotspot.heap.objects import classes_at
from ebpfprof.runtimes.hotspot.heap.vm import Vm
from ebpfprof.worker.snapshot.heap import Unreadable
from ebpfprof.worker.snapshot.spans import Spans

_MOST_REGIONS = 1 << 20


class Counts(NamedTuple):
    collecting: bool
    collections: int
    full_collections: int


class Spaces(NamedTuple):
    old: Spans
    """A young collection leaves these objects where they are."""
    survivors: Spans
    eden: Spans
    """It has gaps that hold what earlier objects left."""
    humongous: I64
    """The addresses of G1's large arrays of primitives, which any collection may free."""

    @property
    def used(self) -> Spans:
        return self.old | self.survivors | self.eden


def read_counts(vm: Vm) -> Counts:
    active = vm.field("CollectedHeap._is_gc_active", "CollectedHeap._is_stw_gc_active")
    total = vm.field("CollectedHeap._total_collections")
    # The tables lack the count of full collections. It is the next member in collectedHeap.hpp.
    return Counts(*vm.memory.unpack(f"<?{total - active - 1}xII", vm.heap + active))


def read_spaces(classes: Classes) -> Spaces:
    vm = classes.vm
    found = _regions(classes) if vm.collector == "G1" else _generations(vm)
    used = found.used
    if not vm.in_heap(np.concatenate([used.starts, used.ends - 8, found.humongous])).all():
        raise Unreadable("the bounds of its spaces are corrupt")
    return found


def _generations(vm: Vm) -> Spaces:
    if vm.collector == "Parallel":
        young, old = (vm.member(0, f"ParallelScavengeHeap._{n}_gen") for n in ("young", "old"))
        owner, tenured, kinds = "PSYoungGen", "PSOldGen._object_space", ["MutableSpace"]
    else:
        young, old = (
            vm.member(vm.heap, f"SerialHeap._{n}_gen", f"GenCollectedHeap._{n}_gen")
            for n in ("young", "old")
        )
        owner, tenured = "DefNewGeneration", "TenuredGeneration._the_space"
        kinds = ["ContiguousSpace", "Space"]

    def used(generation: int, field: str) -> Spans:
        space = vm.member(generation, field)
        bottom, top = (vm.member(space, *(f"{k}.{n}" for k in kinds)) for n in ("_bottom", "_top"))
        return Spans.of([(bottom, top)])

    # The second survivor space is empty, unless a collection has run out of room.
    survivors = used(young, f"{owner}._from_space") | used(young, f"{owner}._to_space")
    eden = used(young, f"{owner}._eden_space")
    return Spaces(used(old, tenured), survivors, eden, np.zeros(0, np.int64))


def _regions(classes: Classes) -> Spaces:
    vm = classes.vm
    region = "G1HeapRegion" if "G1HeapRegion._top" in vm.tables.fields else "HeapRegion"
    table = vm.heap + vm.field("G1CollectedHeap._hrm") + vm.field(f"{region}Manager._regions")
    count = min(vm.member(table, "G1HeapRegionTable._length"), _MOST_REGIONS)
    pointers = vm.memory.array(vm.member(table, "G1HeapRegionTable._base"), count, np.int64)
    members = {name: (f"{region}._{name}", np.int64) for name in ("bottom", "top")}
    layout = vm.record(members | {"type": (f"{region}._type", np.uint32)})
    regions = vm.memory.gather(pointers[pointers != 0], layout)
    free, eden, survivor, first, further = (
        regions["type"] == vm.constants[f"{region}Type::{name}Tag"]
        for name in ("Free", "Eden", "Surv", "StartsHumongous", "ContinuesHumongous")
    )
    has_references = classes.has_elements[classes_at(classes, vm.memory, regions["bottom"][first])]
    primitive = (first | further) & ~np.append(False, has_references)[first.cumsum()]
    old = ~(free | eden | survivor | primitive)

    def used(chosen: np.ndarray) -> Spans:
        return Spans(regions["bottom"][chosen], regions["top"][chosen])

    return Spaces(used(old), used(survivor), used(eden), regions["bottom"][first & primitive])
