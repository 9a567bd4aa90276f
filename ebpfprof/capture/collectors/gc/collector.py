"""Probes the points of each runtime that turns up. Until one does, nothing is loaded."""

import functools
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from ebpfprof.capture.collectors.gc.code import Code
from ebpfprof.capture.collectors.gc.placements import Placements
from ebpfprof.capture.collectors.gc.tracker import GcTracker
from ebpfprof.capture.collectors.probing import LoadOptions, ProbeCollector
from ebpfprof.capture.context import Context
from ebpfprof.capture.kernel.bpf import BpfObject
from ebpfprof.capture.kernel.ring import Ring
from ebpfprof.capture.probes.moved_code import Exclusion
from ebpfprof.capture.probes.probe import Gap, Pacing, Probe, Window
from ebpfprof.capture.process.binaries import Binary
from ebpfprof.capture.process.images import Image
from ebpfprof.common.arrays import U32, U64, Rows
from ebpfprof.common.runtimes import all_runtimes
from ebpfprof.common.symbols import NameSource, Symbol
from ebpfprof.recording.model import Names
from ebpfprof.worker.jobs.sites import Sites

_WALK_GAP_NS = 10_000_000
"""A walk costs as much as ten hits, and a budget is better spent on seeing every collection."""
_SHORT_WALK_GAP_NS = 250_000
"""Windows of hot points are short, and should yield several stacks each."""


class PointCollector(ProbeCollector):
    niche = True
    hot: ClassVar[bool]
    """Which of the points are this collector's."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._tracker = GcTracker.of(context)
        self._ring: Ring | None = None
        self._unread: list[Rows] = []
        self._placements: dict[int, Placements] = {}
        self._exclusions: dict[Image, Exclusion] = {}

    def search(self, binaries: list[Binary]) -> dict[Binary, Sites] | None:
        return self._tracker.search(binaries)

    def choose(self, image: Image, found: dict[Binary, Sites]) -> list[Probe]:
        probes = []
        for watch in self._tracker.watches(found):
            if watch.plan and (points := [p for p in watch.plan.points if p.hot == self.hot]):
                watch.observer.prepare(self.bpf)
                probes += self._code.probes(points, watch.binary, watch.number)
        if probes or image.pid in self._placements:
            self._placements.setdefault(image.pid, Placements()).choose(p.binary for p in probes)
        return probes

    def load_options(self) -> LoadOptions:
        unlimited = self.context.settings.max_overhead is None
        profile = "managed_objects" if self.hot else "gc_pause"
        settings = {
            "class_module": self.context.modules.invent("[classes]", self._name_classes),
            "charged_profile": self.context.events.profile_ids[profile],
            "walk_gap": _SHORT_WALK_GAP_NS if unlimited or self.hot else _WALK_GAP_NS,
            "unbudgeted": unlimited,
        }
        own_programs = (p for runtime in all_runtimes().values() for p in runtime.gc_programs)
        return LoadOptions(settings, name="gc", on_demand=frozenset(own_programs))

    def loaded(self, bpf: BpfObject) -> None:
        self._ring, self._row = Ring(bpf.maps["gc_events"]), bpf.types.struct("gc_event")
        self.watch(self._ring.fd)

    def window_closed(self, window: Window) -> None:
        placements = self._placements.get(window.image.pid, Placements())
        placements.add(window)
        for account in self._tracker.accounts(window.image):
            since = placements.since(account.instance.build.binary)
            account.add_window(window, self.hot, since or window.start)

    def missed(self, gap: Gap) -> None:
        for account in self._tracker.accounts(gap.image):
            account.add_gap(gap, self.hot)

    def withheld(self, image: Image, exclusion: Exclusion) -> None:
        """Its runtimes may become known only later."""
        self._exclusions[image] = exclusion

    def poll(self, now: int) -> None:
        super().poll(now)
        self._read()

    def tick(self, now: int) -> None:
        super().tick(now)
        self._read()
        if self._unread:
            rows, self._unread = np.concatenate(self._unread, dtype=self._row), []
            self._tracker.add(rows, self.hot, now)
        self._explain_holds()
        self._tracker.tick(self.name, now)
        knows = self.context.images.knows
        for pid in [pid for pid in self._placements if not knows(pid)]:
            del self._placements[pid]
            # Only a collection frees it otherwise, and bpf/runtimes/boehm.h has room for few.
            self.bpf.maps["nurseries"].delete(pid)

    def stop(self) -> None:
        super().stop()
        self._tracker.stopped.add(self.name)

    @functools.cached_property
    def _code(self) -> Code:
        return Code(self.bpf)

    def _explain_holds(self) -> None:
        what = "allocations" if self.hot else "collections"
        for image, exclusion in self._exclusions.items():
            for instance in self.context.runtimes.of(image):
                if not (self.hot and "gc" in instance.problems):
                    title = instance.build.runtime.title
                    instance.set_problem("gc", exclusion.sentence(f"{title}'s {what} were", image))
        self._exclusions.clear()

    def _read(self) -> None:
        if self._ring and len(rows := self._ring.read_array(self._row)):
            self._unread.append(rows)

    def _name_classes(
        self, module: int, ids: U32, addresses: U64, done: Callable[[], None]
    ) -> None:
        symbols = []
        for address in addresses.tolist():
            raw = self.bpf.maps["class_names"].get(address).tobytes().partition(b"\0")[0]
            watch = self._tracker.by_number[address >> 32]
            symbols.append([Symbol(f"new {watch.observer.class_name(raw)}")])
        self.context.sink.emit(Names(module, NameSource.DEBUG_INFO, ids, symbols))
        done()


class GcCollector(PointCollector):
    name = "gc"
    hot = False
    pacing = Pacing(start_armed=True, sparse=True)

    def gave_up(self, image: Image, reason: str) -> None:
        for instance in self.context.runtimes.of(image):
            title = instance.build.runtime.title
            problem = f"{title}'s collections were not observed to the end: {reason}."
            instance.set_problem("gc", problem)


class ManagedCollector(PointCollector):
    """Allocation in managed heaps. Its points are hit too often to stay armed."""

    name = "managed"
    hot = True
