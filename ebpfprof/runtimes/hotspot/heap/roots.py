"""What holds Java objects from outside the heap: static fields, threads and the VM's handles."""

from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64, ranges
from ebpfprof.runtimes.hotspot.heap.classes import Classes
from ebpfprof.runtimes.hotspot.heap.vm import Vm

_STORAGES = "_ZN13OopStorageSet9_storagesE"
# From oopStorageSet.hpp and oopStorage.inline.hpp in src/hotspot/share/gc/shared.
_STRONG_STORAGES = 5
_ACTIVE_ARRAY, _BLOCK_COUNT, _BLOCKS = 8, 8, 24
_BLOCK = np.dtype([("oops", np.int64, 64), ("allocated", np.uint64), ("owner", np.int64)])
_MOST_BLOCKS = 1 << 18
_MOST_THREADS = 1 << 16
_DEEPEST_STACK = 1 << 20
_THREAD = {
    "handle": ("JavaThread._threadObj", np.int64),
    "base": ("JavaThread._stack_base", np.int64),
    "size": ("JavaThread._stack_size", np.int64),
    "state": ("JavaThread._thread_state", np.int32),
}


class RootValues(NamedTuple):
    """Addresses. Some are null, and those from the stacks need not be of objects."""

    static_classes: I64
    static_offsets: I64
    statics: I64
    mirrors: I64
    loaders: I64
    constants: I64
    """For each class, the array of the strings and call sites that its code has used."""
    threads: I64
    locals: I64
    compressed_locals: I64
    jni_handles: I64
    vm_handles: I64

    def all_objects(self) -> I64:
        return np.concatenate(self[2:])


class RootSlots:
    """Where the roots are, as far as that can be read ahead."""

    def __init__(self, classes: Classes) -> None:
        vm = self._vm = classes.vm
        self._classes, records = classes, classes.records
        caches = vm.members(records["constants"] * classes.is_instance, "ConstantPool._cache")
        self._constants = vm.members(caches, "ConstantPoolCache._resolved_references")
        counts = records["statics"].astype(np.int64) * classes.is_instance
        self._owners = np.arange(len(records)).repeat(counts)
        self._offsets = classes.statics_offset + ranges(0 * counts, counts) * vm.oop.itemsize
        self._jni = vm.memory.word(vm.field("JNIHandles._global_handles"))
        self._storages = set[int]()
        if address := vm.module.address_of(_STORAGES):
            self._storages = {*vm.memory.unpack(f"{_STRONG_STORAGES}q", address)} - {self._jni}

    def read(self) -> RootValues:
        vm, classes = self._vm, self._classes
        handles = [classes.records["mirror"], classes.loader_handles, self._constants]
        borders = np.cumsum([len(each) for each in handles[:-1]])
        mirrors, loaders, constants = np.split(vm.memory.gather(np.concatenate(handles)), borders)
        bases = mirrors[self._owners]
        slots = np.where(vm.in_heap(bases), bases + self._offsets, 0)
        statics = vm.decode(vm.memory.gather(slots, vm.oop))
        jni = _stored(vm, self._jni)
        others = np.concatenate([jni[:0], *(_stored(vm, each) for each in self._storages)])
        owned = self._owners, self._offsets, statics
        return RootValues(*owned, mirrors, loaders, constants, *_threads(vm), jni, others)


def _stored(vm: Vm, storage: int) -> I64:
    """The objects in an OopStorage. Its layout is not in the tables, but each block names it."""
    array = vm.memory.word(storage + _ACTIVE_ARRAY)
    count = min(vm.memory.u32(array + _BLOCK_COUNT), _MOST_BLOCKS)
    blocks = vm.memory.gather(vm.memory.array(array + _BLOCKS, count, np.int64), _BLOCK)
    oops: I64 = blocks["oops"][blocks["owner"] == storage].ravel()
    return oops.compress(oops != 0)


def _threads(vm: Vm) -> tuple[I64, I64, I64]:
    """The threads' objects, and the words and half words on their stacks that may be oops."""
    memory = vm.memory
    listed = memory.word(vm.field("ThreadsSMRSupport._java_thread_list"))
    count = min(vm.member(listed, "ThreadsList._length", size=4), _MOST_THREADS)
    addresses = memory.array(vm.member(listed, "ThreadsList._threads"), count, np.int64)
    threads = memory.gather(addresses, vm.record(_THREAD))
    lasts = vm.members(addresses + vm.field("JavaThread._anchor"), "JavaFrameAnchor._last_Java_sp")
    stacks = [np.zeros(0, np.int64)]
    for last, (_, end, size, state) in zip(lasts.tolist(), threads.tolist(), strict=True):
        # A thread that is running Java code has no last frame, so all of its stack is searched.
        if last or state == vm.constants["_thread_in_Java"]:
            size = min(end - last if last else size, _DEEPEST_STACK, end)
            words = memory.array(end - size, max(size, 0) // 8, np.int64)
            stacks.append(words[words != 0])
    words = np.concatenate(stacks)
    halves = vm.decode(words.view(np.uint32)) if vm.compressed_oops else words[:0]
    return memory.gather(threads["handle"]), words[vm.in_heap(words)], halves[vm.in_heap(halves)]
