"""The names of a class's fields. See fieldInfo.hpp and utilities/unsigned5.hpp in HotSpot."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.runtimes.hotspot.heap.vm import Vm

_ACC_STATIC = 8
_LONGEST_NAME = 200
_LONGEST_STREAM = 1 << 20
_LOW_BYTES = 191
"""A byte up to this ends a number."""


class Field(NamedTuple):
    name: str
    offset: int
    static: bool


def symbols(vm: Vm, addresses: I64) -> list[str]:
    members = {"length": ("Symbol._length", "u2"), "text": ("Symbol._body", f"S{_LONGEST_NAME}")}
    found = vm.memory.gather(addresses, vm.record(members)).tolist()
    return [text[:length].decode(errors="replace") for length, text in found]


def read_fields(vm: Vm, klass: int) -> list[Field]:
    """Those that the class declares in its source."""
    read = _from_array if "InstanceKlass._fields" in vm.tables.fields else _from_stream
    indexes, offsets, flags = np.array(list(read(vm, klass)), np.int64).reshape(-1, 3).T
    pool = vm.members(np.array([klass]), "InstanceKlass._constants")
    entries = vm.memory.gather(pool + vm.tables.sizes["ConstantPool"] + 8 * indexes)
    static = (flags & _ACC_STATIC > 0).tolist()
    return list(map(Field, symbols(vm, entries), offsets.tolist(), static))


def _from_array(vm: Vm, klass: int) -> Iterator[tuple[int, int, int]]:
    """Up to Java 20. Yields the index of the name, the offset and the access flags."""
    count = vm.member(klass, "InstanceKlass._java_fields_count", size=2)
    data = vm.member(klass, "InstanceKlass._fields") + vm.field("Array<u2>._data")
    width = vm.constants["FieldInfo::field_slots"]
    parts = "name_index", "low_packed", "high_packed", "access_flags"
    columns = [vm.constants[f"FieldInfo::{part}_offset"] for part in parts]
    rows = vm.memory.array(data, count * width, np.uint16).reshape(-1, width)
    for name, low, high, flags in rows[:, columns].tolist():
        yield name, (high << 16 | low) >> vm.constants["FIELDINFO_TAG_SIZE"], flags


def _from_stream(vm: Vm, klass: int) -> Iterator[tuple[int, int, int]]:
    stream = vm.member(klass, "InstanceKlass._fieldinfo_stream")
    size = min(vm.member(stream, "Array<int>._length", size=4), _LONGEST_STREAM)
    numbers = _numbers(vm.memory.read(stream + vm.field("Array<u1>._data"), size))
    optional = [
        vm.constants[f"FieldInfo::FieldFlags::_ff_{name}"]
        for name in ("initialized", "generic", "contended")
    ]
    count, _injected = next(numbers, 0), next(numbers, 0)
    for _ in range(count):
        if len(row := list(itertools.islice(numbers, 5))) < 5:
            return
        name, _signature, offset, access, flags = row
        for bit in optional:
            if flags >> bit & 1:
                next(numbers, 0)
        yield name, offset, access


def _numbers(data: bytes) -> Iterator[int]:
    value = length = 0
    for byte in data:
        value, length = value + ((byte - 1) << 6 * length), length + 1
        if byte <= _LOW_BYTES or length == 5:
            yield value
            value = length = 0
