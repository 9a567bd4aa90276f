"""Finds the tables that objects own. Nothing in a table says what it is."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.runtimes.cpython.heap import layout as at
from ebpfprof.runtimes.cpython.heap import types
from ebpfprof.runtimes.cpython.heap.containers import Tables
from ebpfprof.runtimes.cpython.heap.interpreter import Interpreter
from ebpfprof.runtimes.cpython.heap.types import Kind
from ebpfprof.runtimes.cpython.heap.words import Blocks

POOLED_WORDS = 64
"""The size of the largest block in a pool."""


class Owned(NamedTuple):
    """Tables of one type."""

    type: int
    owners: I64
    """Their addresses."""
    pointers: I64
    counts: I64
    """The words in use from the pointer on, or `POOLED_WORDS` if the table says that itself."""


def owned_by(python: Interpreter, blocks: Blocks, numbers: I64) -> Iterator[Owned]:
    """`numbers` are the blocks' types."""
    column = python.types.column
    kinds, headers = column("kind")[numbers], column("header")[numbers]

    def fields(chosen: I64, *offsets: int) -> list[I64]:
        objects = blocks.addresses[chosen] + headers[chosen]
        return [objects, *(blocks.field(chosen, headers[chosen] + each) for each in offsets)]

    def owned(number: int, objects: I64, pointers: I64, counts: I64 | int = POOLED_WORDS) -> Owned:
        # The keys of empty dicts are a variable of the interpreter.
        real = ((pointers != 0) & ~python.is_static(pointers)).nonzero()[0]
        counts = np.broadcast_to(counts, len(pointers))[real].clip(0, POOLED_WORDS)
        return Owned(number, objects[real], pointers[real], counts)

    if len(chosen := (kinds == Kind.LIST).nonzero()[0]):
        yield owned(types.LIST_ITEMS, *fields(chosen, at.LIST_ITEMS, at.LENGTH))
    if len(chosen := (kinds == Kind.SET).nonzero()[0]):
        objects, tables = fields(chosen, at.SET_TABLE)
        yield owned(types.SET_TABLE, objects, tables * (tables != objects + at.SET_SMALL_TABLE))
    if len(chosen := (kinds == Kind.DEQUE).nonzero()[0]):
        yield owned(types.DEQUE_BLOCK, *fields(chosen, at.LIST_ITEMS))
    if len(chosen := (kinds == Kind.DICT).nonzero()[0]):
        objects, keys, values = fields(chosen, at.DICT_KEYS, at.DICT_VALUES)
        yield owned(types.DICT_KEYS, objects, keys * (values == 0))
        if len(split := values.nonzero()[0]):
            counts = python.containers.shared_counts(keys[split])
            values = values[split] + 8 * (python.minor >= 13)
            yield owned(types.DICT_VALUES, objects[split], values, counts)
    if "managed_values" in python.at and len(
        chosen := column("managed_dict")[numbers].nonzero()[0]
    ):
        objects, words = fields(chosen, python.at["managed_values"])
        values, counts = python.containers.untagged(words), column("attributes")[numbers[chosen]]
        yield owned(types.VALUES, objects, values, counts)


def read_tables(python: Interpreter, number: int, owners: I64) -> list[Tables]:
    """The tables of this type as they are now."""
    containers = python.containers
    return {
        types.LIST_ITEMS: containers.of_lists,
        types.SET_TABLE: containers.of_sets,
        types.DEQUE_BLOCK: containers.of_deques,
        types.DICT_KEYS: containers.of_dicts,
        types.DICT_VALUES: containers.of_dicts,
        types.VALUES: containers.of_instances,
    }[number](owners)
