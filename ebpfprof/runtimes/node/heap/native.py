"""The native blocks that belong to objects: the contents of buffers and of external strings."""

from collections.abc import Sequence

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.runtimes.node.heap.graph import ObjectGraph
from ebpfprof.worker.snapshot.heap import Heap
from ebpfprof.worker.snapshot.memory import Memory

_EXTENSION_WORDS = 4


def native_edges(
    memory: Memory, graph: ObjectGraph, externals: I64, native: Sequence[Heap]
) -> tuple[I64, I64]:
    """Objects and their blocks. `externals` is as the walker has noted them.

    It also keeps these blocks from being searched. Their contents are data, and V8 chains the
    records of all buffers, so that any one of them would hold all others.
    """
    _, latest = np.unique(externals[::-1, 0], return_index=True)
    objects, first, second = externals[::-1][latest].T
    kinds = graph.kinds[graph.find(objects)]
    is_buffer = kinds == graph.layout.type("JS_ARRAY_BUFFER")
    known = is_buffer | graph.layout.is_external_string(kinds)

    # A buffer's extension has a shared pointer to a BackingStore, which starts with the contents.
    words = memory.gather(second[is_buffer], f"V{8 * _EXTENSION_WORDS}").view(np.int64)
    words = words.reshape(-1, _EXTENSION_WORDS)
    heads = memory.gather(words[:, :-1].reshape(-1)).reshape(-1, _EXTENSION_WORDS - 1)
    rows, places = np.nonzero((heads == first[is_buffer, None]) & (heads != 0))
    owners = np.append(np.tile(objects[known], 2), np.tile(objects[is_buffer][rows], 2))
    records = words[rows, places], words[rows, places + 1]
    blocks = np.concatenate([first[known], second[known], *records])

    found = np.zeros(len(blocks), np.bool_)
    for heap in native:
        if len(heap.addresses):
            indexes = heap.addresses.searchsorted(blocks).clip(max=len(heap.addresses) - 1)
            own = heap.addresses[indexes] == blocks
            found |= own
            if heap.scanned is not None:
                heap.scanned = heap.scanned.copy()
                heap.scanned[indexes[own]] = 0
    return owners[found], blocks[found]
