"""Has snapshots find the holders of the sampled blocks, which ties their stacks to the holders."""

import itertools
import time
from collections import Counter
from collections.abc import Callable

import numpy as np

from ebpfprof.capture.collectors.heap.survivor_maps import unpacked_blocks
from ebpfprof.capture.collectors.heap.survivors import SURVIVOR
from ebpfprof.capture.collectors.heap.tracker import HeapTracker
from ebpfprof.capture.context import Context
from ebpfprof.capture.kernel import batches
from ebpfprof.capture.kernel.bpf import BpfObject
from ebpfprof.capture.process.images import Image
from ebpfprof.capture.process.snapshot_feed import SnapshotWatcher
from ebpfprof.common.arrays import I64, Rows
from ebpfprof.common.units import SECOND
from ebpfprof.recording.memory_facts import HolderSite, HolderSites
from ebpfprof.worker.jobs.snapshot import Placed, Taken

_MOST_BATCHES = 2
_MOST_SITES = 2000
_SETTLED_NS = SECOND
"""A younger block is likely to be freed, and its address reused, before the snapshot gets to it."""
_LARGE = 1 << 16

_Key = tuple[int, str, str | None]
"""A stack, a holder's path and a type."""


class HeldBlocks(SnapshotWatcher):
    def __init__(self, context: Context, blocks_of: Callable[[Image], Rows | None]) -> None:
        self._context, self._blocks_of = context, blocks_of
        self._offered: Rows = np.zeros(0, SURVIVOR)

    def addresses(self, image: Image) -> I64:
        blocks = self._blocks_of(image)
        self._offered = np.zeros(0, SURVIVOR) if blocks is None else blocks
        return self._offered["address"].astype(np.int64)

    def sizes(self) -> I64:
        return self._offered["size"].astype(np.int64)

    def taken(
        self, image: Image, taken: Taken, placed: list[Placed | None], rising: list[int]
    ) -> None:
        if (still := self._blocks_of(image)) is None:
            return
        offered, holders = self._offered, taken.snapshot.holders
        # A large block may have been reallocated meanwhile, which leaves it the same block.
        kept = np.isin(offered["born"], still["born"]) | (offered["size"] >= _LARGE)
        samples, weights, largest = (Counter[_Key]() for _ in range(3))
        rows = offered[["stack", "size", "weight"]].tolist()
        for (stack, size, weight), found, is_kept in zip(rows, placed, kept.tolist(), strict=True):
            if found and is_kept and size <= found.size <= 2 * size + 64:
                key = stack, holders[found.holder].path, found.type
                samples[key] += 1
                largest[key] = max(largest[key], size)
                weights[key] += round(weight * size)
        if not samples:
            return
        numbers: dict[int, int] = {}
        sites = [
            HolderSite(
                numbers.setdefault(key[0], len(numbers)),
                *key[1:],
                samples[key],
                weight,
                largest=largest[key],
            )
            for key, weight in weights.most_common(_MOST_SITES)
        ]
        process = self._context.sink.process_id(image)
        self._context.stacks.flush()
        fact = HolderSites(process, sites, by_address=True)
        self._context.sink.emit(fact.record(process, "heap", stack_keys=list(numbers)))


def live_blocks(tracker: HeapTracker, bpf: BpfObject) -> Rows:
    """Rows of `SURVIVOR`."""
    found = [tracker.survivors.trusted()]
    if tracker.continuous is not None:
        for name in ("heap_blocks", "heap_recent"):
            for keys, values in itertools.islice(batches.batches(bpf.maps[name]), _MOST_BATCHES):
                own = values if name == "heap_blocks" else values["block"]
                rows = unpacked_blocks(keys, own, tracker.image.pid)
                found.append(rows[own["window"] == tracker.continuous])
    blocks = np.concatenate(found, dtype=SURVIVOR)
    settled = blocks["born"] < time.monotonic_ns() - _SETTLED_NS
    return blocks[settled | (blocks["size"] >= _LARGE)]
