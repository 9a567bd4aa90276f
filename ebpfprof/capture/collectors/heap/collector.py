"""The native heap's collector: chooses the probes, and feeds a tracker for each process."""

import os
import time
from functools import cached_property
from typing import Any

import numpy as np

from ebpfprof.capture.collectors.heap import allocators
from ebpfprof.capture.collectors.heap.binding import AllocatorBinding
from ebpfprof.capture.collectors.heap.cpu_clock import CpuClock
from ebpfprof.capture.collectors.heap.held_blocks import HeldBlocks, live_blocks
from ebpfprof.capture.collectors.heap.kernel_maps import TALLY, HeapMaps
from ebpfprof.capture.collectors.heap.own_time import Bounded
from ebpfprof.capture.collectors.heap.survivor_maps import SurvivorMaps
from ebpfprof.capture.collectors.heap.tail_calls import TailCalls
from ebpfprof.capture.collectors.heap.tracker import HeapTracker
from ebpfprof.capture.collectors.heap.window_index import ScaledWindow, WindowIndex
from ebpfprof.capture.collectors.probing import ProbeCollector
from ebpfprof.capture.context import Context
from ebpfprof.capture.probes.probe import Gap, Pacing, Probe, Window
from ebpfprof.capture.probes.programs import LoadOptions
from ebpfprof.capture.probes.search import SiteSearch
from ebpfprof.capture.process.binaries import Binary
from ebpfprof.capture.process.images import Image
from ebpfprof.capture.sink import as_text
from ebpfprof.common.arrays import Rows
from ebpfprof.common.collectors import CALLS, HEAP, LOCKS
from ebpfprof.common.units import SECOND
from ebpfprof.recording.heap_facts import Summary
from ebpfprof.worker.jobs.allocators import HIDES_NEW
from ebpfprof.worker.jobs.sites import FindSites, Sites

_LINGER_NS = 250_000
_SWAP_GRACE_NS = SECOND // 20
_CLOCK_NS = SECOND // 10
_REMEMBER_NS = 15 * SECOND
_SWEEP_NS = 5 * SECOND
_LAST_CHECK_S = 2
_EXACT_ENTRIES = {"heap_blocks": 1 << 21, "heap_tallies_0": 1 << 17, "heap_tallies_1": 1 << 17}
_HITS_PER_BLOCK = 3
_STACKS_SHARE = 0.005
"""The share of wall time that stack walks may take, however few the calls."""
_UNBUDGETED_STACKS = 0.25
"""What stack walks may add to the probes' cost without a budget. With one they may double it."""
_STRIPPED = (
    "It is statically linked and stripped, so its allocator cannot be found. Install its debug "
    "symbols, or use the page_faults profile to see who grows its memory."
)
_HIDDEN_NEW = (
    "It has its own operator new and is stripped, so its new cannot be found. Unless "
    "that calls malloc, the heap profiles lack its blocks. Install its debug symbols."
)


class HeapCollector(ProbeCollector):
    name = "heap"
    pacing = Pacing(linger_ns=_LINGER_NS)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._exact = context.settings[HEAP] == "exact"
        self._budget = context.settings.max_overhead
        self._factor = int.from_bytes(os.urandom(8)) | 1
        self._trackers: dict[Image, HeapTracker] = {}
        self._switched_off: dict[Image, int] = {}
        self._tail_calls = TailCalls(lambda job: SiteSearch(job, context.worker, self._wake))
        self._bindings: dict[int, AllocatorBinding] = {}
        """By PID: a brief program may end before it is looked at, probed as the one before it."""
        self._lost_before: dict[int, int] = {}
        """By PID: the frees that earlier processes lost, which had the same entry in the kernel."""
        self._clocks: dict[int, CpuClock] = {}
        self._window_index = WindowIndex()
        self._unplaced: Rows = np.zeros(0, TALLY)
        self._swapped_at: int | None = None
        self._sweep_at: int | None = None
        self._set_clock_at = 0
        context.snapshots.watchers.append(HeldBlocks(context, self._live_blocks))

    def wanted(self) -> FindSites:
        return allocators.wanted()

    def load_options(self) -> LoadOptions:
        entries = dict(_EXACT_ENTRIES) if self._exact else {}
        if self._budget is None:
            entries |= {"heap_recent": 1, "heap_survivors": 1, "heap_timings": 1}
        settings = {
            "windows_possible": self._budget is not None,
            "count_allocated_bytes": bool(self.context.settings[CALLS]),
            "watch_locks": self.context.settings[LOCKS],
            "fingerprint_factor": self._factor,
        }
        return LoadOptions(settings, entries)

    @cached_property
    def _maps(self) -> HeapMaps:
        return HeapMaps(self.bpf)

    @cached_property
    def _survivors(self) -> SurvivorMaps:
        return SurvivorMaps(self.bpf, self._maps, self._factor, budgeted=self._budget is not None)

    def search(self, binaries: list[Binary]) -> dict[Binary, Sites] | None:
        found = super().search(binaries)
        return found and self._tail_calls.followed(found)

    def choose(self, image: Image, found: dict[Binary, Sites]) -> list[Probe]:
        providers = allocators.providers_of(found)
        if allocators.is_stripped_static(providers):
            self._warn(next(iter(found)).name, _STRIPPED)
        elif hiding := [binary for binary, sites in found.items() if HIDES_NEW in sites.symbols]:
            self._warn(hiding[0].name, _HIDDEN_NEW)
        if probes := allocators.probes_for(providers):
            libraries = {binary for binary, each in providers.items() if each.is_allocator_library}
            ranges = [(m.start, m.end) for m in image.space.mappings if m.binary in libraries]
            code = self.bpf.maps["heap_code"]
            code.put(image.pid, np.array(ranges, np.uint64).tobytes()[: code.value.itemsize])
            view, before = self._kernel_view(image), self._bindings.get(image.pid)
            if before is None or before.image is not image:
                view["beneath"] = 0
            self._bindings[image.pid] = AllocatorBinding(image, providers)
            self._bindings[image.pid].update()
            self._lost_before.setdefault(image.pid, int(view["lost_frees"]))
            self._clocks.setdefault(image.pid, CpuClock(image.pid)).read()
        return probes

    def image_changed(self, image: Image) -> None:
        super().image_changed(image)
        if image in self._trackers and not self.context.wants(self.name, image):
            self._switched_off.setdefault(image, time.monotonic_ns())

    def window_closed(self, window: Window) -> None:
        if not window.image.name:  # a command that has yet to exec
            return
        if (tracker := self._trackers.get(window.image)) is None:
            clock = self._clocks.get(window.image.pid) or CpuClock(window.image.pid)
            tracker = self._trackers[window.image] = HeapTracker(self.context, window.image, clock)
            self._name_allocator(window.image, tracker.summary)
        before = tracker.continuous
        tracker.add_window(window)
        if before is not None and before != tracker.continuous:
            self._sweep_at = 0
        continuous = window.number == tracker.continuous
        trap_ns = self.context.arming.calibrated.costs.emulated
        by_thread, span = tracker.weigh(window, self._maps.timings_of(window.number), trap_ns)
        # Another thread may have taken the place of a timing. Then wall time has to do.
        scale = 1.0 if continuous else window.scale
        usual = Bounded(scale, scale, scale / (1 - min(window.distortion, 0.99) * (not continuous)))
        times = window.start, window.end
        self._window_index.add(
            ScaledWindow(window.number, tracker, usual, by_thread, span, *times, continuous)
        )

    def missed(self, gap: Gap) -> None:
        if tracker := self._trackers.get(gap.image):
            before = tracker.continuous
            tracker.add_gap(gap)
            if before != tracker.continuous:
                self._sweep_at = 0

    def poll(self, now: int) -> None:
        super().poll(now)
        if not self.is_loaded:
            return
        if self._budget is not None and now >= self._set_clock_at:
            self._maps.set_clock()
            self._set_clock_at = now + _CLOCK_NS
        self._survivors.finish_checks()
        if self._swapped_at and now > self._swapped_at + _SWAP_GRACE_NS and not self.stopped:
            self._take_tallies(self._swapped_at)
            self._publish(self._swapped_at)
            self._swapped_at = None

    def collect(self, now: int) -> None:
        if self.stopped:
            self._finish(now)
            return
        if self._swapped_at is None:
            self._maps.swap_tallies()
            self._swapped_at = now
        for tracker in self._living():
            net_blocks = self._kernel_view(tracker.image)["net_blocks"]
            tracker.record_size(now, int(net_blocks))
        if not self._survivors.busy:
            self._update_survivors(now)
            due = {each: each.survivors.due(now, now - each.period[0]) for each in self._living()}
            self._survivors.start_checks(due)

    def _live_blocks(self, image: Image) -> Rows | None:
        """The sampled blocks of a process that are still allocated, as far as is known."""
        if (tracker := self._trackers.get(image)) is None or self.stopped:
            return None
        return live_blocks(tracker, self.bpf)

    def _living(self) -> list[HeapTracker]:
        return [tracker for image, tracker in self._trackers.items() if image.end is None]

    def _kernel_view(self, image: Image) -> Any:
        return self._maps.processes[image.pid % len(self._maps.processes)]

    def _name_allocator(self, image: Image, summary: Summary) -> None:
        if (binding := self._bindings.get(image.pid)) is None:
            return
        binding.update()
        for problem in binding.problems():
            self._warn(image.name, problem)
        number = int(self._kernel_view(image)["beneath"])
        beneath = allocators.Allocator(number - 1) if number else None
        summary.allocator, summary.allocator_details = binding.kind(beneath), binding.title(beneath)

    def _warn(self, program: str, problem: str) -> None:
        text = f"{as_text(program)}: {problem}"
        self.notice_once(f"heap.{text}", text)

    def _take_tallies(self, now: int) -> None:
        """Rows wait until their window is over, since its length gives their scale."""
        rows = np.append(self._unplaced, self._maps.take_tallies())
        waiting = np.ones(len(rows), np.bool_)
        placed: dict[HeapTracker, list[Rows]] = {}
        for window, own in self._window_index.split(rows["window"], rows["born"]):
            scales = window.scales(rows["tid"][own])
            rows["low"][own], rows["scale"][own], rows["high"][own] = scales
            rows["span"][own], waiting[own] = window.span_ns, False
            placed.setdefault(window.tracker, []).append(rows[own])
        rows["waits"] += 1
        self._unplaced = rows[waiting & (rows["waits"] < _REMEMBER_NS / SECOND)]
        tracked = sum(tracker.tracked for tracker in self._trackers.values())
        for tracker, parts in placed.items():
            if not tracker.closed:
                tracker.add_tallies(np.concatenate(parts), now)
                self._set_interval(tracker, tracked)

    def _set_interval(self, tracker: HeapTracker, tracked: int) -> None:
        if self._exact:
            return
        costs, sample_ns = self.context.arming.calibrated.costs, self._maps.sample_ns
        share = _HITS_PER_BLOCK * costs.emulated / sample_ns
        wall_share = min(_STACKS_SHARE, (self._budget or 1) / 6)
        interval = tracker.interval.choose(
            share if self._budget else share * _UNBUDGETED_STACKS,
            wall_share * SECOND / sample_ns,
            max(tracked, tracker.tracked),
        )
        self._kernel_view(tracker.image)["interval"] = tracker.summary.interval_bytes = interval

    def _publish(self, now: int) -> None:
        for image, tracker in list(self._trackers.items()):
            # By then its last window has been reported, and its last tallies taken.
            over = image.end is not None and image.end < now - SECOND // 2
            # Frees are missed from a switch on, so its blocks can no longer be called live.
            over |= self._switched_off.get(image, now) < now - SECOND
            if image.end is None or not tracker.summary.allocator:
                self._name_allocator(image, tracker.summary)
            lost = int(self._kernel_view(image)["lost_frees"])
            tracker.summary.lost_frees = lost - self._lost_before.get(image.pid, 0)
            tracker.publish(now, final=over or self.stopped)
            if over and not self.stopped:
                tracker.release(now)
                self._survivors.forget(tracker.survivors.blocks["key"])
                del self._trackers[image]
                self._switched_off.pop(image, None)
                if tracker.tracked:
                    self._sweep_at = self._sweep_at or now + _SWEEP_NS
        for pid in [p for p in self._bindings if not self.context.images.knows(p)]:
            del self._bindings[pid], self._lost_before[pid], self._clocks[pid]
            self.bpf.maps["heap_code"].delete(pid)

    def _update_survivors(self, now: int) -> None:
        trackers = set(self._trackers.values())
        cycling = any(tracker.continuous is None for tracker in trackers)
        if cycling or any(len(tracker.survivors.blocks) for tracker in trackers):
            self._survivors.collect(trackers, self._window_index)
        everywhere = self._sweep_at is not None and now >= self._sweep_at
        if everywhere or cycling:
            self._survivors.sweep(trackers, self._window_index, everywhere=everywhere)
        if everywhere:
            self._sweep_at = None
        if self._sweep_at is None:
            # Only now can no block in the maps still refer to an old window.
            self._window_index.forget(now - _REMEMBER_NS)
            if cycling:
                self._sweep_at = now + _SWEEP_NS

    def _finish(self, now: int) -> None:
        self._take_tallies(now)
        self._maps.swap_tallies()
        self._take_tallies(now)
        deadline = time.monotonic() + _LAST_CHECK_S
        self._survivors.finish_checks(_LAST_CHECK_S)
        if self._budget is not None and not self._survivors.busy:
            self._update_survivors(now)
            every = {each: np.arange(len(each.survivors.blocks)) for each in self._living()}
            self._survivors.start_checks(every)
            self._survivors.finish_checks(max(deadline - time.monotonic(), 0))
        self._publish(now)
