"""Moves blocks from the kernel's maps to the watch of their process, and has them checked."""

import contextlib
import threading
import time
from collections.abc import Callable, Collection

import numpy as np

from ebpfprof.capture.collectors.heap import exposure
from ebpfprof.capture.collectors.heap.account import Account
from ebpfprof.capture.collectors.heap.fingerprints import Inspection, inspect
from ebpfprof.capture.collectors.heap.origins import Origin, Origins
from ebpfprof.capture.collectors.heap.watch import WATCHED
from ebpfprof.capture.kernel import batches
from ebpfprof.capture.kernel.bpf import BpfObject
from ebpfprof.common.arrays import I64, U64, Rows
from ebpfprof.common.units import SECOND

_MOST_WATCHED = 32768
_SETTLED_NS = SECOND // 4


class SurvivorMaps:
    def __init__(self, bpf: BpfObject, factor: int, *, budgeted: bool) -> None:
        self._budgeted = budgeted
        self._survivors = bpf.maps["heap_survivors"]
        self._recent, self._blocks = bpf.maps["heap_recent"], bpf.maps["heap_blocks"]
        self._sightings = bpf.maps["heap_sightings"].view()
        self._factor = factor
        self._reader: threading.Thread | None = None
        self._seen: list[tuple[Account, I64, Inspection, int]] = []

    @property
    def busy(self) -> bool:
        """Watches must stay as they are until `finish_checks` has taken the results."""
        return self._reader is not None

    def collect(self, accounts: Collection[Account], origins: Origins) -> None:
        """Admits new survivors, and notes whose addresses have come back."""
        keys, values = batches.entries(self._survivors)
        order = keys.argsort()
        keys, values = keys[order], values[order]
        new = np.ones(len(keys), np.bool_)
        for account in accounts:
            blocks = account.watch.blocks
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
        keys, values = keys[new], values[new]

        arrivals: dict[Account, list[Rows]] = {}
        for origin, own in origins.split(values["block"]["window"], values["block"]["time"]):
            if origin.account.closed:
                self.forget(keys[own])
            elif not origin.open:
                watched = _watched(keys[own], values[own], origin)
                watched["fingerprinted"] = True
                watched["weight"] *= exposure.weights(
                    exposure.exposures(values["block"][own], self._sightings),
                    exposure.usual_lifetimes(watched["stack"], origin.account.lifetimes),
                    origin.end - origin.start,
                )
                telling = watched["weight"] > 0
                self.forget(watched["key"][~telling])
                arrivals.setdefault(origin.account, []).append(watched[telling])
        for account, parts in arrivals.items():
            self._admit(account, np.concatenate(parts, dtype=WATCHED), accounts)

    def sweep(self, accounts: Collection[Account], origins: Origins, *, everywhere: bool) -> None:
        """Removes the blocks of windows that are over. Those of a long one go on to the watch."""
        for source in (self._recent, self._blocks)[: 1 + everywhere]:
            for keys, values in batches.batches(source):
                blocks = values["block"] if source is self._recent else values
                for origin, own in origins.split(blocks["window"], blocks["time"]):
                    if origin.open or not (self._budgeted or origin.account.closed):
                        continue
                    batches.delete_all(source, keys[own])
                    if origin.continuous and not origin.account.closed:
                        # A young one may have been freed, and replaced, before we can look at it.
                        old = own & (blocks["time"] < origin.end - _SETTLED_NS)
                        self._hand_over(keys[old], blocks[old], origin, accounts)

    def forget(self, keys: U64) -> None:
        batches.delete_all(self._survivors, keys)

    def start_checks(self, accounts: Collection[Account], due: Callable[[Account], I64]) -> None:
        """On a thread, since reading waits while the target holds its own mmap lock."""
        work = [(account, due(account)) for account in accounts if len(account.watch.blocks)]
        seen = self._seen = []

        def read() -> None:
            for account, chosen in work:
                blocks, now = account.watch.blocks[chosen], time.monotonic_ns()
                with contextlib.suppress(OSError):
                    found = inspect(account.image.any_thread, blocks, self._factor)
                    seen.append((account, chosen, found, now))

        if any(len(chosen) for _, chosen in work):
            self._reader = threading.Thread(target=read, daemon=True)
            self._reader.start()

    def finish_checks(self, wait_s: float = 0) -> None:
        if self._reader is None:
            return
        self._reader.join(wait_s)
        if not self._reader.is_alive():
            self._reader = None
            for account, chosen, found, when in self._seen:
                # After an exec, what was read is another program's memory.
                if account.image.end is None:
                    self.forget(account.watch.judge(chosen, found, when))

    def _hand_over(
        self, keys: U64, blocks: Rows, origin: Origin, accounts: Collection[Account]
    ) -> None:
        values = np.zeros(len(keys), self._survivors.value)
        values["block"] = blocks
        fitted = batches.put_all(self._survivors, keys, values)
        self._admit(origin.account, _watched(keys, values, origin)[:fitted], accounts)

    def _admit(self, account: Account, new: Rows, accounts: Collection[Account]) -> None:
        watching = sum(1 for other in accounts if other is account or len(other.watch.blocks))
        self.forget(account.watch.admit(new, _MOST_WATCHED // watching))


def _watched(keys: U64, survivors: Rows, origin: Origin) -> Rows:
    """Undoes the packing of bpf/probes/heap_blocks.h."""
    watched, blocks = np.zeros(len(keys), WATCHED), survivors["block"]
    watched["key"] = keys
    watched["address"] = (keys ^ np.uint64(origin.account.image.pid << 42)) << np.uint64(3)
    watched["size"] = blocks["shape"] >> np.uint64(16)
    watched["allocator"] = blocks["shape"] >> np.uint64(12) & np.uint64(15)
    watched["weight"] = (blocks["shape"] & np.uint64(4095)) * origin.scales(blocks["tid"])[1]
    watched["stack"], watched["tid"] = blocks["stack"], blocks["tid"]
    watched["window"] = 0 if origin.continuous else origin.number
    watched["born"] = blocks["time"]
    watched["first"] = watched["latest"] = survivors["words"]
    for name in ("header", "written", "came_back"):
        watched[name] = survivors[name]
    return watched
