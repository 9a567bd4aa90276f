"""Probes the garbage collector of each runtime that is found. Until then nothing is loaded."""

import functools
import time
from collections.abc import Iterable
from typing import ClassVar

from ebpfprof.capture.collectors.gc.compiler import PointCompiler
from ebpfprof.capture.collectors.gc.tracker import GcTracker
from ebpfprof.capture.collectors.probing import ProbeCollector
from ebpfprof.capture.context import Context
from ebpfprof.capture.probes.moved_code import Exclusion
from ebpfprof.capture.probes.probe import Gap, Pacing, Probe, Window
from ebpfprof.capture.probes.programs import LoadOptions
from ebpfprof.capture.process.binaries import Binary
from ebpfprof.capture.process.images import Image
from ebpfprof.common.runtimes import all_runtimes
from ebpfprof.worker.jobs.sites import Sites

_WALK_GAP_NS = 10_000_000
"""A walk costs as much as ten hits, and a budget is better spent on seeing every collection."""
_SHORT_WALK_GAP_NS = 250_000
"""Windows of hot points are short, and should yield several stacks each."""


class _ArmedSince:
    """Since when each runtime's probes have been in one process without a break.

    A window's start will not do: exec or dlopen can bring a runtime into an open window.
    """

    def __init__(self) -> None:
        self._chosen_at: dict[Binary, int] = {}
        self._latest: set[Binary] = set()
        self._window: int | None = None
        self._opened_at = 0

    def choose(self, binaries: Iterable[Binary]) -> None:
        """Binaries that are no longer chosen keep their probes until the window ends."""
        self._latest = set(binaries)
        self._chosen_at = dict.fromkeys(self._latest, time.monotonic_ns()) | self._chosen_at

    def add(self, window: Window) -> None:
        if window.number != self._window:
            if self._window is not None:
                self._chosen_at = {binary: self._chosen_at[binary] for binary in self._latest}
            self._window, self._opened_at = window.number, window.start

    def since(self, binary: Binary) -> int | None:
        chosen_at = self._chosen_at.get(binary)
        return chosen_at and max(chosen_at, self._opened_at)


class PointCollector(ProbeCollector):
    niche = True
    hot: ClassVar[bool]
    """It probes the points whose `Point.hot` has this value."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._tracker = GcTracker.of(context)
        self._armed_since: dict[int, _ArmedSince] = {}
        self._exclusions: dict[Image, Exclusion] = {}

    def search(self, binaries: list[Binary]) -> dict[Binary, Sites] | None:
        return self._tracker.search(binaries)

    def choose(self, image: Image, found: dict[Binary, Sites]) -> list[Probe]:
        probes = []
        for observed in self._tracker.builds(found):
            if observed.plan and (points := [p for p in observed.plan.points if p.hot == self.hot]):
                observed.observer.prepare(self.bpf)
                probes += self._compiler.probes(points, observed.binary, observed.number)
        if probes or image.pid in self._armed_since:
            self._armed_since.setdefault(image.pid, _ArmedSince()).choose(p.binary for p in probes)
        return probes

    def load_options(self) -> LoadOptions:
        unlimited = self.context.settings.max_overhead is None
        profile = "managed_objects" if self.hot else "gc_pause"
        settings = {
            "class_module": self.context.modules.invent("[classes]", self._name_class),
            "charged_profile": self.context.events.profile_ids[profile],
            "walk_gap": _SHORT_WALK_GAP_NS if unlimited or self.hot else _WALK_GAP_NS,
            "unbudgeted": unlimited,
        }
        of_runtimes = frozenset(p for each in all_runtimes().values() for p in each.gc_programs)
        return LoadOptions(
            settings, {}, "gc", on_demand=of_runtimes, ring=("gc_events", "gc_event")
        )

    def window_closed(self, window: Window) -> None:
        armed = self._armed_since.get(window.image.pid, _ArmedSince())
        armed.add(window)
        for recorder in self._tracker.recorders(window.image):
            since = armed.since(recorder.instance.build.binary)
            recorder.add_window(window, self.hot, since or window.start)

    def missed(self, gap: Gap) -> None:
        for recorder in self._tracker.recorders(gap.image):
            recorder.add_gap(gap, self.hot)

    def withheld(self, image: Image, exclusion: Exclusion) -> None:
        """Reported at the next tick, because the process's runtimes may not be known yet."""
        self._exclusions[image] = exclusion

    def tick(self, now: int) -> None:
        super().tick(now)
        if self.ring and len(rows := self.ring.take()):
            self._tracker.add(rows, self.hot, now)
        self._explain_exclusions()
        self._tracker.tick(self.name, now)
        knows = self.context.images.knows
        for pid in [pid for pid in self._armed_since if not knows(pid)]:
            del self._armed_since[pid]
            for observed in self._tracker.by_number.values():
                observed.observer.forget(self.bpf, pid)

    def stop(self) -> None:
        super().stop()
        self._tracker.stopped.add(self.name)

    @functools.cached_property
    def _compiler(self) -> PointCompiler:
        return PointCompiler(self.bpf)

    def _explain_exclusions(self) -> None:
        what = "allocations" if self.hot else "collections"
        for image, exclusion in self._exclusions.items():
            for instance in self.context.runtimes.of(image):
                if not (self.hot and "gc" in instance.problems):
                    title = instance.build.runtime.title
                    instance.set_problem("gc", exclusion.sentence(f"{title}'s {what} were", image))
        self._exclusions.clear()

    def _name_class(self, address: int) -> str:
        entry = self.bpf.maps["class_names"].get(address)
        observer = self._tracker.by_number[int(entry["runtime"])].observer
        return "new " + observer.class_name(entry["words"].tobytes().partition(b"\0")[0])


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
