"""ETS tables, from erl_db_util.h, erl_db_hash.h and erl_db_tree.h."""

import numpy as np

from ebpfprof.common.arrays import I64, Rows, ranges
from ebpfprof.runtimes.erlang.heap.binaries import Binaries
from ebpfprof.runtimes.erlang.heap.layout import WORD
from ebpfprof.runtimes.erlang.heap.lists import walk
from ebpfprof.runtimes.erlang.heap.tally import Part, Tally
from ebpfprof.runtimes.erlang.heap.vm import Vm

# All in words. The same in both releases.
_OWNED_TABLES = 6
_NEXT_OWNED, _NAME, _METHODS, _COUNTERS, _COMPRESSED = 4, 26, 28, 29, 36
_ROOT, _BUCKET_COUNT, _SEGMENTS = 38, 40, 42
_TABLE_WORDS = 43
_SLOT_WORDS = 8
_FIRST_SEGMENT, _LATER_SEGMENT = 256, 2048

_KINDS = ("db_hash", "db_tree", "db_catree")
_COUNTERS_KEPT, _DECENTRALIZED = 2, 1 << 32
_BLOCK_SIZE_MASK, _COUNTER_OVERHEAD = (1 << 32) - 8, 88
_MOST_SLOTS = 1025
_MOST_TABLES = 1 << 18
_MOST_OBJECTS, _OBJECTS_IN_ALL = 1 << 16, 1 << 18
_LONGEST_CHAIN = 1 << 10
_DEEPEST_TREE = 64


def add_tables(vm: Vm, tally: Tally, binaries: Binaries, processes: Rows) -> None:
    """Each process has a ring of the tables that it owns."""
    data = processes["specific_data"]
    heads = vm.memory.gather(data[data != 0] + WORD * _OWNED_TABLES)
    nodes = walk(vm.memory, heads, _TABLE_WORDS, _NEXT_OWNED, _MOST_TABLES)
    tables = nodes.words[np.unique(nodes.addresses, return_index=True)[1]]
    kinds = [vm.module.address_of(kind) or -1 for kind in _KINDS]
    counts, sizes = _counters(vm, tables).T
    sane = np.isin(tables[:, _METHODS], kinds) & (counts >= 0) & (sizes > counts)
    sane &= (tables[:, _COUNTERS] & ~_DECENTRALIZED == _COUNTERS_KEPT) & (sizes <= tally.largest)
    tally.skipped += int((~sane).sum())
    tables, counts, sizes = tables[sane], counts[sane], sizes[sane]
    names, places = np.unique(tables[:, _NAME], return_inverse=True)
    owners = [tally.owner(f"ETS table {vm.quoted(name)}") for name in names.tolist()]
    of_tables = np.array(owners, np.int64)[places]
    tally.add(Part.ROWS, of_tables, counts, sizes)

    # The counters leave out the large binaries, so a sample of the objects is searched for them.
    wanted = np.minimum(counts, _MOST_OBJECTS) * (tables[:, _COMPRESSED] & 0xFFFFFFFF == 0)
    wanted = np.ceil(wanted * min(1, _OBJECTS_IN_ALL / max(int(wanted.sum()), 1))).astype(np.int64)
    for kind, sample in zip(kinds, (_hashed, _ordered), strict=False):
        own = np.flatnonzero((tables[:, _METHODS] == kind) & (wanted > 0))
        which, lists = sample(vm, tables[own], wanted[own])
        weights = np.maximum(counts[own] / np.maximum(np.bincount(which, minlength=len(own)), 1), 1)
        binaries.add(of_tables[own[which]], lists, weights[which])


def _counters(vm: Vm, tables: I64) -> I64:
    """The objects and the bytes of each. A table may have a pair for each group of schedulers.

    Their number is in no exported variable, but follows from the size of their block.
    """
    memory, found = vm.memory, tables[:, _COUNTERS + 1 : _COUNTERS + 3].copy()
    spread = np.flatnonzero(tables[:, _COUNTERS] & _DECENTRALIZED)
    arrays = found[spread, 0]
    block_sizes = memory.gather(memory.gather(arrays) - WORD) & _BLOCK_SIZE_MASK
    slots = (block_sizes - _COUNTER_OVERHEAD) // (WORD * _SLOT_WORDS)
    slots = np.where((slots > 0) & (slots <= _MOST_SLOTS), slots, 0)
    addresses = arrays.repeat(slots) + WORD * (2 + _SLOT_WORDS * ranges(0 * slots, slots))
    found[spread] = 0
    np.add.at(found, spread.repeat(slots), memory.gather(addresses, "2i8"))
    return found


def _hashed(vm: Vm, tables: I64, wanted: I64) -> tuple[I64, I64]:
    """For the objects in the first buckets: the index of the table, and the off-heap list."""
    counts = np.clip(tables[:, _BUCKET_COUNT], 0, 2 * wanted + _FIRST_SEGMENT)
    which, buckets = np.arange(len(tables)).repeat(counts), ranges(0 * counts, counts)
    segments = (buckets + _LATER_SEGMENT - _FIRST_SEGMENT) // _LATER_SEGMENT
    starts = vm.memory.gather(tables[which, _SEGMENTS] + WORD * segments)
    heads = vm.memory.gather(starts + WORD * (buckets % _LATER_SEGMENT))
    nodes = walk(vm.memory, heads, 3, 0, _LONGEST_CHAIN)
    return which[nodes.lists], nodes.words[:, 2]


def _ordered(vm: Vm, tables: I64, wanted: I64) -> tuple[I64, I64]:
    """The same for the upper levels of trees."""
    which, nodes, left = np.arange(len(tables)), tables[:, _ROOT], wanted.copy()
    found = [(which[:0], nodes[:0])]
    for _ in range(_DEEPEST_TREE):
        if not (own := (nodes != 0) & (left[which] > 0)).any():
            break
        which, words = which[own], vm.memory.gather(nodes[own], "4i8")
        found.append((which, words[:, 3]))
        left -= np.bincount(which, minlength=len(tables))
        which, nodes = which.repeat(2), words[:, :2].reshape(-1)
    which, lists = map(np.concatenate, zip(*found, strict=True))
    return which, lists
