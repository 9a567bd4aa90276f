"""Each process's heaps, mailbox and binaries, as `erts_process_memory` counts them."""

import numpy as np

from ebpfprof.common.arrays import I64, Rows, ranges
from ebpfprof.runtimes.erlang.heap.binaries import Binaries
from ebpfprof.runtimes.erlang.heap.layout import WORD
from ebpfprof.runtimes.erlang.heap.lists import walk
from ebpfprof.runtimes.erlang.heap.tally import Part, Tally
from ebpfprof.runtimes.erlang.heap.vm import Vm

_QUEUES = ("inner_queue", "middle_queue", "outer_queue")
# In words: ErtsMessage, which may end in an ErlHeapFragment.
_MESSAGE_WORDS, _ATTACHED, _TERM, _OWN_FRAGMENT = 11, 1, 2, 5
_FRAGMENT_WORDS, _OFF_HEAP, _ALLOCATED, _USED = 5, 1, 3, 4
_EXTERNAL_DATA, _PIECE_WORDS = 3, 5
_COMBINED = 1
_MOST_MESSAGES = 1 << 16
_MOST_FRAGMENTS = 1 << 12
_MOST_PIECES = 1 << 21


def add_processes(vm: Vm, tally: Tally, binaries: Binaries, owners: I64, rows: Rows) -> None:
    _add_heaps(vm, tally, owners, rows)
    _add_mailboxes(vm, tally, binaries, owners, rows)
    fragments = walk(vm.memory, rows["fragments"], _FRAGMENT_WORDS, 0, _MOST_FRAGMENTS)
    binaries.add(owners[fragments.lists], fragments.words[:, _OFF_HEAP])
    binaries.add(owners, rows["writable_binaries"])
    # For a list that cannot be read, the collector's own count must do.
    broken = binaries.add(owners, rows["off_heap"])
    sizes = WORD * (rows["young_binary_words"] + rows["old_binary_words"])[broken]
    sizes = np.where((sizes > 0) & (sizes <= tally.largest), sizes, 0)
    tally.add(Part.BINARIES, owners[broken], np.zeros(len(sizes)), sizes)
    tally.estimate(owners[broken], sizes)


def _add_heaps(vm: Vm, tally: Tally, owners: I64, rows: Rows) -> None:
    young, old = WORD * rows["heap_words"], rows["old_heap_end"] - rows["old_heap"]
    old = np.where(tally.fit(rows["old_heap"], old), old, 0)
    # While a collection is put off, the process allocates in a fragment.
    starts = np.where(rows["abandoned_heap"], rows["abandoned_heap"], rows["heap"])
    fragments = WORD * rows["fragment_words"]
    fragments += np.where(rows["abandoned_heap"], rows["heap_end"] - rows["heap"], 0)
    sane = tally.fit(starts, young) & tally.fit(starts, fragments)
    sizes = vm.layout.process.itemsize + young + old + fragments
    untouched = tally.absent(starts, young) + tally.absent(rows["old_heap"], old)
    tally.add(Part.HEAP, owners, sane, sizes * sane, untouched * sane)


def _add_mailboxes(vm: Vm, tally: Tally, binaries: Binaries, owners: I64, rows: Rows) -> None:
    """Of a long queue the start is read, and taken to stand for the rest."""
    heads = np.concatenate([rows[queue] for queue in _QUEUES])
    nodes = walk(vm.memory, heads, _MESSAGE_WORDS, 0, _MOST_MESSAGES)
    # Signals have a header in place of a term. A message from another node may have none yet.
    terms, attached = nodes.words[:, _TERM], nodes.words[:, _ATTACHED]
    own = (terms & 3 != 0) | ((terms == 0) & (attached != 0))
    which, terms, attached = nodes.lists[own] % len(rows), terms[own], attached[own]
    fragments = nodes.words[own, _OWN_FRAGMENT:]
    apart, remote = np.flatnonzero(attached != _COMBINED), np.flatnonzero(terms == 0)
    fragments[apart] = vm.memory.gather(attached[apart], (np.int64, (fragments.shape[1],)))
    used = WORD * fragments[:, _USED]
    after = attached[remote] + WORD * _FRAGMENT_WORDS + used[remote]
    used[remote] = WORD * fragments[remote, _ALLOCATED] + _encoded_bytes(vm, after)
    sizes = WORD * _MESSAGE_WORDS + np.where(tally.fit(nodes.addresses[own], used), used, 0)

    seen = np.bincount(which, minlength=len(rows))
    counted = rows["queued"] + rows["arriving"] + rows["waiting"] * vm.layout.counts_waiting
    counted = np.where(counted <= tally.largest // (WORD * _OWN_FRAGMENT), counted, 0)
    cut = nodes.cut.reshape(len(_QUEUES), -1).any(axis=0)
    # A queue that changes under the walk may end early, or seem to have no end.
    scaled = cut | (counted > 2 * seen + _MOST_FRAGMENTS)
    weights = np.where(scaled, np.maximum(counted, 0) / np.maximum(seen, 1), 1)[which]
    tally.add(Part.MAILBOX, owners[which], weights, sizes * weights)
    tally.estimate(owners[which], sizes * weights * scaled[which])
    binaries.add(owners[which], fragments[:, _OFF_HEAP], weights)


def _encoded_bytes(vm: Vm, externals: I64) -> I64:
    """What each ErtsDistExternal keeps of the buffers that its message arrived in."""
    pieces = vm.memory.gather(externals + WORD * _EXTERNAL_DATA)
    counts = vm.memory.gather(pieces + WORD)
    counts = np.where((counts > 0) & (counts <= _MOST_FRAGMENTS), counts, 0)
    counts[counts.cumsum() > _MOST_PIECES] = 0
    addresses = pieces.repeat(counts) + WORD * _PIECE_WORDS * ranges(0 * counts, counts)
    _, _, starts, ends, buffers = vm.memory.gather(addresses, (np.int64, (_PIECE_WORDS,))).T
    sizes = np.clip(ends - starts, 0, 1 << 32) * (buffers != 0)
    which = np.arange(len(counts)).repeat(counts)
    return np.bincount(which, sizes, len(counts)).astype(np.int64)
