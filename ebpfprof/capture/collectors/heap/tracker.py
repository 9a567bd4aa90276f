"""Turns one process's tallies and survivors into heap profiles and facts in the recording."""

import math
from collections import deque

import numpy as np
from msgspec.structs import replace

from ebpfprof.capture.collectors.heap.cpu_clock import CpuClock
from ebpfprof.capture.collectors.heap.cut_bursts import CutBursts
from ebpfprof.capture.collectors.heap.estimate import TotalsEstimator
from ebpfprof.capture.collectors.heap.kernel_maps import TallyKind
from ebpfprof.capture.collectors.heap.own_time import Bounded, Prices
from ebpfprof.capture.collectors.heap.sampling_interval import SamplingInterval
from ebpfprof.capture.collectors.heap.scaling import ThreadScaler
from ebpfprof.capture.collectors.heap.sums import Sums
from ebpfprof.capture.collectors.heap.survivors import SurvivorSet
from ebpfprof.capture.collectors.records import make_events
from ebpfprof.capture.context import Context
from ebpfprof.capture.probes.probe import Gap, Window
from ebpfprof.capture.process import procfs
from ebpfprof.capture.process.images import Image
from ebpfprof.common.arrays import Rows
from ebpfprof.common.collectors import HEAP
from ebpfprof.common.units import SECOND
from ebpfprof.recording import heap_facts
from ebpfprof.recording.heap_facts import WINDOW_GROUPS
from ebpfprof.recording.model import Readings, Unmeasured

_MOST_DETAILS = 20_000
_DETAILS_PER_SECOND = 1000
_BRIEF_NS = SECOND // 10
_MOSTLY_ARMED = 0.9
_SIZES = "RssAnon", "VmSwap", "VmData"


class HeapTracker:
    def __init__(self, context: Context, image: Image, clock: CpuClock) -> None:
        self._context, self._sink = context, context.sink
        self._budgeted = context.settings.max_overhead is not None
        self.image = image
        self.summary = heap_facts.Summary(mode=context.settings[HEAP])
        self.interval = SamplingInterval()
        self.survivors = SurvivorSet()
        self.start = self.end = 0
        self.closed = False
        self.continuous: int | None = None
        """The number of the window that is still open, if the probes now stay armed."""
        self._continuous_since = 0
        self._armed: deque[tuple[int, int]] = deque()
        """The start and length of each window."""
        self._cycled_open_ns = self._distorted_ns = 0.0
        self._exact_level = Sums.empty(3)  # blocks, bytes, samples
        self._published_level = Sums.empty(2)
        self._sizes, self.lifetimes, self._frees = Sums.empty(2), Sums.empty(2), Sums.empty(3)
        self._scaler, self._estimator = ThreadScaler(), TotalsEstimator()
        self._allocated, self._groups = Sums.empty(2), Sums.empty(1)
        self._bursts = CutBursts()
        self._allocated_at = 0
        self._clock = clock
        self._gap_cpu_ns = 0
        """What the process is known to have used since its last window."""
        self._threads: dict[int, int] = {}
        self._first_mapped = 0
        self._most_live = math.inf
        """No estimate of the live bytes may exceed the memory that the process has."""
        self._details_due = 0
        self._stale = False

    @property
    def tracked(self) -> int:
        return int(self._exact_level.values[:, 2].sum())

    @property
    def period(self) -> tuple[int, int]:
        """The time that the survivors are evidence for: until the probes stayed armed."""
        end = self.end if self.continuous is None else self._continuous_since
        return max(self.start, end - heap_facts.HORIZON_NS), end

    def add_window(self, window: Window) -> None:
        self.start, self.end = self.start or window.since, window.end
        self.summary.armed_ns += window.end - window.start
        self.summary.unwatched_ns = 0
        self._armed.append((window.start, window.end - window.start))
        while self._armed[0][0] < window.start - heap_facts.HORIZON_NS:
            self._armed.popleft()
        lasting = window.continuous or window.ongoing
        if lasting and self._budgeted:
            self._bursts.add_slice(window)
        if window.number == self.continuous:
            return
        if not self._budgeted:
            if self.continuous is not None:
                self.summary.missed_ns += window.start - window.since
            self.continuous, self._continuous_since = window.number, window.start
            return
        self._exact_level = Sums.empty(3)
        self.continuous = window.number if lasting else None
        if lasting:
            self._continuous_since = window.start
        else:
            self._cycled_open_ns += window.end - window.start
            self._distorted_ns += window.distortion * (window.end - window.start)

    def add_gap(self, gap: Gap) -> None:
        self.summary.unwatched_ns = gap.end - gap.since
        self._gap_cpu_ns = self._clock.used_until(gap.end)
        if self._budgeted and self.continuous is not None and gap.end - gap.since >= SECOND:
            # Frees are being missed, so from now on only the survivors count as live.
            self.continuous, self._exact_level, self._stale = None, Sums.empty(3), True

    def weigh(self, window: Window, timings: Rows, trap_ns: int) -> tuple[dict[int, Bounded], int]:
        """Returns the scale of each thread that the window met, and the time it stands for."""
        if not self._budgeted:
            return {}, 0
        prices = Prices(trap_ns, self.summary.allocator)
        self._clock.take(window.since)
        if armed := window.number == self.continuous:
            self._estimator.skip(self._clock.take(window.start))
        used, self._gap_cpu_ns = self._clock.take(window.end), 0
        outside, inside = max(used - window.cost_ns, used // 10), Bounded(0, 0, 0)
        crowded = window.end - window.since < _BRIEF_NS or window.cost_ns > used // 2
        if crowded and window.start == (self._continuous_since if armed else self._armed[0][0]):
            # The process's clock is too coarse for this, or shows little but the probes.
            inside = self._scaler.own_ns(window, timings, prices)
            outside = 0 if armed else max(used - window.cost_ns - round(inside.likely), 0)
        own = Bounded(*(ns + outside for ns in inside))
        self.summary.cpu_ns += round(own.likely)
        span = self._estimator.add_window(window, own, armed=armed, met=len(timings) > 0)
        if armed:
            self._scaler.skip_armed(timings)
            return {}, span
        return self._scaler.scales(window, timings, outside, prices), span

    def add_tallies(self, rows: Rows, now: int) -> None:
        """`scale` makes a row stand for the time between windows too."""
        self._stale = True
        allocated, released, calls, untracked = (
            rows[rows["kind"] == TallyKind[name]]
            for name in ("ALLOCATED", "RELEASED", "FREE_CALL", "UNTRACKED")
        )
        self.interval.observe(allocated)
        self.summary.samples += int(allocated["samples"].sum())
        unseen = untracked["bucket"] == 1
        self.summary.untracked += int(untracked["samples"][~unseen].sum())
        self.summary.unseen_addresses += int(untracked["samples"][unseen].sum())

        blocks, size = _scaled(allocated, "blocks"), _scaled(allocated, "bytes")
        sums = Sums.of(allocated["stack"], allocated["tid"], blocks, size).plus()
        if len(allocated):
            self._emit_allocated(sums, now, estimated=allocated["span"].any())
        if self._budgeted:
            self._estimator.add_tallies(allocated)
            self._bursts.add_tallies(rows, allocated, now)
            self._allocated = self._allocated.plus(sums).at_most(_MOST_DETAILS)
            groups = Sums.of(allocated["stack"], allocated["window"] % WINDOW_GROUPS, size)
            estimated = groups.take(allocated["scale"] > 1)
            self._groups = self._groups.plus(estimated).at_most(_MOST_DETAILS)
        self._sizes = _with_buckets(self._sizes, allocated)
        self.lifetimes = _with_buckets(self.lifetimes, released)
        count = _scaled(calls, "blocks")
        columns = count, _scaled(calls, "bytes"), count * calls["bucket"]
        frees = Sums.of(calls["stack"], self._thread_ids(calls["tid"]), *columns)
        self._frees = self._frees.plus(frees).at_most(_MOST_DETAILS)

        counted = (rows["kind"] != TallyKind.FREE_CALL) & (rows["stack"] != Unmeasured.SKIPPED)
        if self._budgeted:
            counted &= rows["window"] == (self.continuous or -1)
        rows = rows[counted]
        sign = np.where(rows["kind"] == TallyKind.ALLOCATED, 1, -1)
        changes = (sign * rows[name] for name in ("blocks", "bytes", "samples"))
        self._exact_level = self._exact_level.plus(Sums.of(rows["stack"], rows["tid"], *changes))

    def publish(self, now: int, *, final: bool) -> None:
        if not self.start:
            return
        if final:
            self._add_unwatched(now)
        evidence = {}
        if self._stale or len(self.survivors.blocks) or final:
            evidence = self.survivors.evidence(*self.period)
            exact = self._exact_level._replace(values=self._exact_level.values[:, :2])
            # A free can be read a moment before the allocation that another thread is tallying.
            exact = exact.take(exact.values.min(axis=1) >= 0)
            self._set_level(exact.plus(self.survivors.level(evidence, self._most_live)), now)
        self._publish_summary()
        if final or ((self._stale or evidence) and now >= self._details_due):
            self._stale = False
            self._publish_details(evidence, now)

    def release(self, now: int) -> None:
        """The process or its probes have gone. Its blocks are no longer live, yet not freed."""
        self.closed = True
        self._emit("left", self._published_level, now)
        self._set_level(Sums.empty(2), now)

    def record_size(self, now: int, net_blocks: int) -> None:
        self._clock.read()
        status = procfs.status(self.image.any_thread)
        if "RssAnon" in status:
            resident, swapped, mapped = (int(status.get(label, "0")[0]) * 1024 for label in _SIZES)
            self._first_mapped = self._first_mapped or mapped
            self._most_live = max(resident + swapped, mapped - self._first_mapped)
            values: dict[str, float] = {
                "heap_bytes": resident + swapped,
                "heap_mapped_bytes": mapped,
                "heap_net_blocks": net_blocks,
            }
            process = self._sink.process_id(self.image)
            self._sink.emit(Readings(self._sink.since_start(now), process, values))

    def _add_unwatched(self, now: int) -> None:
        """Estimates the time since the last window, and since the last that met each thread."""
        shares = self._scaler.take_arrears(self.end)
        arrears = self._allocated.times_by_part(shares)
        self._estimator.add_arrears(*arrears.values.sum(axis=0).tolist())
        self._allocated = self._allocated.plus(arrears)
        by_id = {self._threads[tid]: shares[tid] for tid in shares.keys() & self._threads.keys()}
        share = self._estimator.settle(self._gap_cpu_ns)
        self._emit_allocated(arrears.plus(self._allocated.times(share)), now, estimated=True)
        self._frees = self._frees.plus(self._frees.times_by_part(by_id)).times(1 + share)
        self._groups = self._groups.times(1 + share)

    def _emit_allocated(self, sums: Sums, now: int, *, estimated: bool) -> None:
        """An estimate is spread over the time since the last one, as the CPU time was."""
        since, self._allocated_at = self._allocated_at or self.start, now
        emitted = sums.times(0)
        for moment, share in self._clock.progress(since, now) if estimated else []:
            if moment < now:
                before, emitted = emitted, sums.times(share)
                self._emit("alloc", emitted.plus(before.negated()), moment)
        self._emit("alloc", sums.plus(emitted.negated()), now)

    def _set_level(self, level: Sums, now: int) -> None:
        self._emit("inuse", level.plus(self._published_level.negated()), now)
        self._published_level = level

    def _emit(self, family: str, sums: Sums, now: int) -> None:
        queue = self._context.events
        for weights, profile in zip(sums.values.T, ("objects", "space"), strict=True):
            if (some := weights != 0).any():
                columns = {"stack": sums.stacks[some], "weight": weights[some]}
                events = make_events(queue, f"{family}_{profile}", some.sum(), time=now, **columns)
                queue.add_for_threads(events, self._thread_ids(sums.parts[some]))

    def _thread_ids(self, tids: np.ndarray) -> np.ndarray:
        """Remembered here, since a block can outlive the thread that allocated it."""
        distinct, places = np.unique(tids, return_inverse=True)
        for tid in set(distinct.tolist()) - self._threads.keys():
            self._threads[tid] = self._sink.thread_id(self.image, tid)
        return np.array([self._threads[tid] for tid in distinct.tolist()], np.uint32)[places]

    def _publish_summary(self) -> None:
        summary, clock = self.summary, self._sink.since_start
        summary.start_ns, summary.end_ns = clock(self.start), clock(self.end)
        armed = self.continuous is not None
        summary.continuous_since_ns = clock(self._continuous_since) if armed else None
        unseen = self._bursts.unseen.values.sum(axis=0).tolist()
        if self._budgeted:
            span = self.end + summary.unwatched_ns - self.start
            watched = min(summary.armed_ns / max(span, 1), self._estimator.counted_share(*unseen))
            cycled = watched < _MOSTLY_ARMED
            summary.mode = "windowed" if cycled or not armed else "sampled"
        if self._cycled_open_ns:
            summary.distortion = self._distorted_ns / self._cycled_open_ns
        if summary.mode == "windowed":
            summary.windows = self._estimator.windows
            summary.margins = self._estimator.margins(self._gap_cpu_ns, *unseen)
        self._sink.emit(summary.record(self._sink.process_id(self.image)))

    def _publish_details(self, evidence: dict[int, heap_facts.Survivors], now: int) -> None:
        tables = self._sizes, self.lifetimes, self._frees, self._groups, self._bursts.unseen
        watched = np.array(list(evidence), np.uint64)
        keys = np.unique(np.concatenate([watched, *(table.stacks for table in tables)]))
        sizes, lifetimes, frees, groups, unseen = (
            np.column_stack([keys.searchsorted(table.stacks), table.parts, table.values]).tolist()
            for table in tables
        )
        survivors = [
            replace(each, stack=int(keys.searchsorted(key)))
            for key, each in zip(watched, evidence.values(), strict=True)
        ]
        start, end = map(self._sink.since_start, self.period)
        armed = []
        if evidence:
            starts, lengths = np.array(self._armed).T
            sums, _ = np.histogram(starts, heap_facts.SLICES, self.period, weights=lengths)
            armed = sums.tolist()
        cut_off = [(stack, size) for stack, _, _, size in unseen]
        details = heap_facts.Details(
            [], sizes, lifetimes, frees, survivors, start, end, armed, groups, cut_off
        )
        self._context.stacks.flush()
        self._sink.emit(details.record(self._sink.process_id(self.image), stack_keys=keys.tolist()))
        rows = sum(len(table.stacks) for table in tables) + len(evidence)
        self._details_due = now + int((1.5 + rows / _DETAILS_PER_SECOND) * SECOND)


def _scaled(rows: Rows, name: str) -> np.ndarray:
    """Exact where the scale is 1, however large the sum."""
    scaled: np.ndarray = rows[name] + np.rint(rows[name] * (rows["scale"] - 1)).astype(np.int64)
    return scaled


def _with_buckets(histograms: Sums, rows: Rows) -> Sums:
    more = Sums.of(rows["stack"], rows["bucket"], rows["samples"], _scaled(rows, "blocks"))
    return histograms.plus(more).at_most(_MOST_DETAILS)
