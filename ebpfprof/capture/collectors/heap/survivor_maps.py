"""Moves blocks from the kernel's maps to their process's survivors, and has them checked."""

import contextlib
import threading
import time
from collections.abc import Collection

import numpy as np

from ebpfprof.capture.collectors.heap import exposure
from ebpfprof.capture.collectors.heap.allocators import Allocator
from ebpfprof.capture.collectors.heap.fingerprints import inspect
from ebpfprof.capture.collectors.heap.kernel_maps import HeapMaps
from ebpfprof.capture.collectors.heap.survivors import SURVIVOR, Inspection
from ebpfprof.capture.collectors.heap.tracker import HeapTracker
from ebpfprof.capture.collectors.heap.window_index import ScaledWindow, WindowIndex
from ebpfprof.capture.kernel import batches
from ebpfprof.capture.kernel.bpf import BpfObject
from ebpfprof.capture.kernel.btf import types_of
from ebpfprof.common.arrays import I64, U64, Rows
from ebpfprof.common.units import SECOND

_PACKING = types_of("heap").enum_class("block_packing", "BLOCK_")
_FREE_SILENTLY = [Allocator.JEMALLOC, Allocator.CUSTOM]
_MOST_WATCHED = 32768
_SETTLED_NS = SECOND // 4


class SurvivorMaps:
    def __init__(self, bpf: BpfObject, maps: HeapMaps, factor: int, *, budgeted: bool) -> None:
        self._budgeted = budgeted
        self._survivors = bpf.maps["heap_survivors"]
        self._recent, self._blocks = bpf.maps["heap_recent"], bpf.maps["heap_blocks"]
        self._maps, self._factor = maps, factor
        self._reader: threading.Thread | None = None
        self._seen: list[tuple[HeapTracker, I64, Inspection, int]] = []

    @property
    def busy(self) -> bool:
        """The survivors must stay as they are until `finish_checks` has taken the results."""
        return self._reader is not None

    def collect(self, trackers: Collection[HeapTracker], windows: WindowIndex) -> None:
        """Admits new survivors, and notes whose addresses have come back."""
        keys, values = batches.entries(self._survivors)
        order = keys.argsort()
        keys, values = keys[order], values[order]
        new = np.ones(len(keys), np.bool_)
        for tracker in trackers:
            blocks = tracker.survivors.blocks
            if len(blocks) and len(keys):
                at = np.minimum(keys.searchsorted(blocks["key"]), len(keys) - 1)
                same = values["block"]["time"][at].astype(np.int64) == blocks["born"]
                same &= keys[at] == blocks["key"]
                blocks["came_back"] |= ~same | (values["came_back"][at] != 0)
                # Its successor has its place in the map.
                blocks["key"][~same] = 0
                new[at[same]] = False
            else:
                blocks["came_back"] = True
            if tracker.continuous is not None:  # Then the tallies have their successors.
                self.forget(tracker.survivors.drop_resized())
        keys, values = keys[new], values[new]

        arrivals: dict[HeapTracker, list[Rows]] = {}
        for window, own in windows.split(values["block"]["window"], values["block"]["time"]):
            if window.tracker.closed:
                self.forget(keys[own])
            elif not window.open:
                watched = _unpacked(keys[own], values[own], window)
                watched["fingerprinted"] = True
                factors = exposure.weights(
                    exposure.exposures(values["block"][own], self._maps.timings_of(window.number)),
                    exposure.usual_lifetimes(watched["stack"], window.tracker.lifetimes),
                    window.end - window.start,
                )
                watched["weight"] *= np.where(watched["continued"], 1, factors)
                telling = watched["weight"] > 0
                self.forget(watched["key"][~telling])
                arrivals.setdefault(window.tracker, []).append(watched[telling])
        for tracker, parts in arrivals.items():
            self._admit(tracker, np.concatenate(parts, dtype=SURVIVOR), trackers)

    def sweep(
        self, trackers: Collection[HeapTracker], windows: WindowIndex, *, everywhere: bool
    ) -> None:
        """Removes the blocks of windows that are over. Those of a long one become survivors."""
        for source in (self._recent, self._blocks)[: 1 + everywhere]:
            for keys, values in batches.batches(source):
                blocks = values["block"] if source is self._recent else values
                for window, own in windows.split(blocks["window"], blocks["time"]):
                    if window.open or not (self._budgeted or window.tracker.closed):
                        continue
                    batches.delete_all(source, keys[own])
                    if window.continuous and not window.tracker.closed:
                        # A young one may have been freed, and replaced, before we can look at it.
                        old = own & (blocks["time"] < window.end - _SETTLED_NS)
                        self._hand_over(keys[old], blocks[old], window, trackers)

    def forget(self, keys: U64) -> None:
        batches.delete_all(self._survivors, keys)

    def start_checks(self, due: dict[HeapTracker, I64]) -> None:
        """On a thread, since reading waits while the target holds its own mmap lock."""
        work = [(tracker, chosen) for tracker, chosen in due.items() if len(chosen)]
        seen = self._seen = []

        def read() -> None:
            for tracker, chosen in work:
                blocks, now = tracker.survivors.blocks[chosen], time.monotonic_ns()
                with contextlib.suppress(OSError):
                    found = inspect(tracker.image.any_thread, blocks, self._factor)
                    seen.append((tracker, chosen, found, now))

        if work:
            self._reader = threading.Thread(target=read, daemon=True)
            self._reader.start()

    def finish_checks(self, wait_s: float = 0) -> None:
        if self._reader is None:
            return
        self._reader.join(wait_s)
        if not self._reader.is_alive():
            self._reader = None
            for tracker, chosen, found, when in self._seen:
                # After an exec, what was read is another program's memory.
                if tracker.image.end is None:
                    self.forget(tracker.survivors.judge(chosen, found, when))

    def _hand_over(
        self, keys: U64, blocks: Rows, window: ScaledWindow, trackers: Collection[HeapTracker]
    ) -> None:
        values = np.zeros(len(keys), self._survivors.value)
        values["block"] = blocks
        fitted = batches.put_all(self._survivors, keys, values)
        self._admit(window.tracker, _unpacked(keys, values, window)[:fitted], trackers)

    def _admit(self, tracker: HeapTracker, new: Rows, trackers: Collection[HeapTracker]) -> None:
        watching = sum(1 for other in trackers if other is tracker or len(other.survivors.blocks))
        self.forget(tracker.survivors.admit(new, _MOST_WATCHED // watching))


def unpacked_blocks(keys: U64, blocks: Rows, pid: int) -> Rows:
    """Undoes the packing of bpf/probes/heap_blocks.h. The weights are those within a window."""
    rows = np.zeros(len(keys), SURVIVOR)
    rows["key"] = keys
    rows["address"] = (keys ^ pid << int(_PACKING.PID_SHIFT)) << int(_PACKING.ALIGNMENT_BITS)
    rows["size"], rest = divmod(blocks["shape"], 1 << _PACKING.SIZE_SHIFT)
    rows["continued"], rest = divmod(rest, int(_PACKING.CONTINUED))
    rows["allocator"], rows["weight"] = divmod(rest, 1 << _PACKING.WEIGHT_BITS)
    rows["frees_silently"] = np.isin(rows["allocator"], _FREE_SILENTLY)
    rows["stack"], rows["tid"], rows["born"] = blocks["stack"], blocks["tid"], blocks["time"]
    return rows


def _unpacked(keys: U64, survivors: Rows, window: ScaledWindow) -> Rows:
    watched = unpacked_blocks(keys, survivors["block"], window.tracker.image.pid)
    watched["weight"] *= np.where(watched["continued"], 1, window.scales(watched["tid"])[1])
    watched["window"] = 0 if window.continuous else window.number
    watched["first"] = watched["latest"] = survivors["words"]
    for name in ("header", "written", "came_back"):
        watched[name] = survivors[name]
    return watched
