"""Puts jemalloc's extents and caches together into one heap."""

from dataclasses import dataclass

import numpy as np

from ebpfprof.common import text
from ebpfprof.common.arrays import I64
from ebpfprof.worker.snapshot.heap import Heap, Unreadable
from ebpfprof.worker.snapshot.memory import Memory
from ebpfprof.worker.snapshot.native._blocks import Blocks, BlockTable
from ebpfprof.worker.snapshot.native._shared import FRAGMENTED, not_read, places
from ebpfprof.worker.snapshot.native.jemalloc.caches import Caches
from ebpfprof.worker.snapshot.native.jemalloc.extents import Tree, find_root
from ebpfprof.worker.snapshot.native.jemalloc.layout import NODE_BYTES, Layout, find_bins
from ebpfprof.worker.snapshot.spans import Spans
from ebpfprof.worker.snapshot.target import Module, Target

_BASE_ALIGNMENT = 2 << 20
_LARGEST_BASE_BLOCK = 1 << 30
_EMPTY_BEFORE_A_LEAF = 1 << 16
"""Only a few of the root's slots are set, and they lie close together."""
_MOST_CANDIDATES = 1 << 12
_NEGLIGIBLE = 0.02
"""The share of the heap that may be changing shape at any moment."""


@dataclass(kw_only=True)
class JemallocHeap(Heap):
    tree: Tree
    caches: Caches
    unused_bytes: int
    """Resident, in extents that hold no block."""

    def size_now(self, address: int) -> int:
        if not self.spans.holds(np.array([address]))[0] or self.caches.still_hold(address):
            return 0
        return self.tree.size_at(address)

    def remedy(self, free_bytes: int) -> str | None:
        if 2 * self.unused_bytes <= free_bytes:
            return FRAGMENTED
        return (
            f"{text.size(self.unused_bytes)} of it is whole pages, which return only while the "
            "program keeps calling malloc. Set MALLOC_CONF=background_thread:true to free them "
            "within seconds, or MALLOC_CONF=dirty_decay_ms:0 for at once, at the cost of speed."
        )


def read_heap(target: Target, module: Module, layout: Layout) -> Heap | None:
    memory, resident = target.memory, target.memory.residency.anonymous
    variables = module.spans & resident
    if not (tree := _find_tree(memory, module, layout, variables)):
        return None
    extents, table = tree.extents(), BlockTable(target)
    for addresses, sizes in tree.blocks(extents):
        table.add(Blocks(addresses, sizes, memory.gather(addresses)))
    if tree.odd_slabs > tree.slabs / 2:
        raise Unreadable(f"its slabs are not laid out as those of {layout.name} are")
    spans = Spans(extents.starts, extents.ends)
    if tree.odd_bytes > _NEGLIGIBLE * spans.size:
        not_read(target, layout.name, f"{text.size(tree.odd_bytes)} of its extents")

    metadata = _base_blocks(memory, np.append(extents.records, list(tree.leaves.values())))
    variables -= Spans.of([(tree.root, tree.root + NODE_BYTES)])
    pointers = [words[metadata.holds(words)] for _, words in memory.pieces(variables)]
    arenas = np.unique(np.concatenate(pointers))[:_MOST_CANDIDATES]
    caches = Caches(memory, layout, len(tree.bins.sizes), arenas)

    addresses, sizes, types = table.columns()
    used = np.ones(len(addresses), np.bool_)
    used[(cached := places(addresses, caches.blocks))[cached >= 0]] = False
    addresses, sizes, types = addresses[used], sizes[used], types[used]
    scanned = sizes.copy()
    for stack in caches.stacks:
        index = int(addresses.searchsorted(stack, "right")) - 1
        if index >= 0 and stack - int(addresses[index]) < int(sizes[index]):
            scanned[index] = 0
    return JemallocHeap(
        name=layout.name,
        managed=False,
        spans=spans,
        addresses=addresses,
        sizes=sizes,
        scanned=scanned,
        types=types,
        type_table=table.types,
        hidden=metadata,
        tree=tree,
        caches=caches,
        unused_bytes=sum((each & resident).size for each in tree.unused),
    )


def _find_tree(memory: Memory, module: Module, layout: Layout, variables: Spans) -> Tree | None:
    """None if jemalloc has not been used."""
    bins, last, slots = None, 0, []
    for address, words in memory.pieces(variables):
        bins = bins or find_bins(memory, address, words)
        if len(used := address + 8 * np.flatnonzero(words)):
            slots += used[np.diff(used, prepend=last) > _EMPTY_BEFORE_A_LEAF].tolist()
            last = int(used[-1])
    root = next(filter(None, (find_root(memory, slot) for slot in slots[:_MOST_CANDIDATES])), None)
    if root and not bins:
        # Before 5.2 the table is a constant.
        constant = Spans.of(r[:2] for r in memory.regions if not r.writable) & module.spans
        bins = next(filter(None, (find_bins(memory, *n) for n in memory.pieces(constant))), None)
    if root and not bins:
        raise Unreadable("it was built with size classes that are not known")
    if bins and not root:
        raise Unreadable("its table of extents was not found")
    return Tree(memory, layout, bins, root) if root and bins else None


def _base_blocks(memory: Memory, inside: I64) -> Spans:
    """Those of jemalloc's own bookkeeping. Each starts with its size and a link to an older one."""

    def block_at(start: int) -> tuple[int, int] | None:
        size, _, _, unused = memory.unpack("4q", start)
        sound = 0 < size <= _LARGEST_BASE_BLOCK and start < unused <= start + size
        return (start, start + size) if sound and (start | size) % _BASE_ALIGNMENT == 0 else None

    found: dict[int, int] = {}
    end = 0
    for address in np.unique(inside.astype(np.int64) & -_BASE_ALIGNMENT).tolist():
        if address < end:
            continue
        lowest = region.start if (region := memory.region_at(address)) else address
        starts = range(
            address, max(lowest, end, address - _LARGEST_BASE_BLOCK) - 1, -_BASE_ALIGNMENT
        )
        block = next(filter(None, map(block_at, starts)), None)
        end = max(block[1] if block else 0, address + _BASE_ALIGNMENT)
        while block and block[0] not in found:
            found[block[0]] = block[1]
            block = block_at(memory.word(block[0] + 8))
    return Spans.of(found.items())
