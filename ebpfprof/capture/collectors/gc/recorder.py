"""Turns the events of one runtime in one process into profiles, readings and a summary."""

import numpy as np
from msgspec.structs import replace

from ebpfprof.capture.collectors.gc.deferred_pauses import DeferredPauses
from ebpfprof.capture.collectors.gc.pauses import PauseStatistics
from ebpfprof.capture.collectors.gc.reconciler import Reconciler
from ebpfprof.capture.collectors.records import make_events
from ebpfprof.capture.context import Context
from ebpfprof.capture.probes.probe import Gap, Window
from ebpfprof.capture.runtimes.driver import Instance
from ebpfprof.capture.runtimes.gc.observer import Observer, Plan
from ebpfprof.capture.runtimes.gc.values import ABSENT_WORD
from ebpfprof.common.arrays import Rows
from ebpfprof.recording.gc import HEAP_READINGS, GcSummary
from ebpfprof.recording.model import Readings, Unmeasured

_PROFILES = {"bytes": "managed_space", "objects": "managed_objects"}
_READING_GAP_NS = 50_000_000
_SHORTEST_LIFE_NS = 20_000_000
_MISSED = (
    "Garbage collection in {} was not observed in a process that ended before it could be probed: "
    "give that program itself to `ebpfprof run`."
)


class _Windows:
    """One collector's windows. Allocations wait here until their window's scale is known."""

    def __init__(self) -> None:
        self.armed_ns = self.watched_ns = self.since = self.horizon = 0
        self._gap_ns = 0
        self.waiting: list[Rows] = []
        self._recent: list[tuple[int, float]] = []

    def add(self, window: Window, unbroken_since: int) -> None:
        if not self.since and window.continuous:
            if window.end <= unbroken_since:
                return
            window = replace(window, since=unbroken_since, start=unbroken_since)
        self.armed_ns += window.end - window.start
        self.watched_ns += window.end - window.since - self._gap_ns
        self._gap_ns = 0
        self.since, self.horizon = self.since or window.since, window.lingered
        self._recent.append((window.lingered, window.scale))

    def add_gap(self, gap: Gap) -> None:
        if self.since:
            self.watched_ns += gap.end - gap.since - self._gap_ns
            self._gap_ns = gap.end - gap.since

    def take(self, final: bool) -> tuple[Rows, Rows] | None:
        """The rows whose windows have closed, and the scale of each row."""
        recent, self._recent = self._recent or [(self.horizon, 1.0)], self._recent[-1:]
        if not any(map(len, self.waiting)):
            self.waiting.clear()
            return None
        rows = np.concatenate(self.waiting, dtype=self.waiting[0].dtype)
        known = final | (rows["time"] <= self.horizon)
        self.waiting, rows = [rows[~known]], rows[known]
        ends, scales = map(np.array, zip(*recent, strict=True))
        return rows, np.append(scales, 1.0)[np.searchsorted(ends.astype(np.uint64), rows["time"])]


class GcRecorder:
    def __init__(
        self, context: Context, instance: Instance, observer: Observer, plan: Plan
    ) -> None:
        self.instance, self._observer, self._plan = instance, observer, plan
        self._sink, self._queue = context.sink, context.events
        self._wants = context.wants
        self._pauses = PauseStatistics(plan.generations, self._sink.start)
        self._windows = {False: _Windows(), True: _Windows()}
        """By `Point.hot`."""
        self._reconcilers = {u: Reconciler(self._events(name, 1)) for u, name in _PROFILES.items()}
        self._deferred = DeferredPauses()
        self._levels: dict[str, int] = {}
        self._peak_heap: int | None = None
        self._unattributed_ns = 0
        self._recorded: GcSummary | None = None

    def add_window(self, window: Window, hot: bool, unbroken_since: int) -> None:
        """`unbroken_since` is when this runtime's probes were armed, perhaps within the window."""
        self._windows[hot].add(window, max(unbroken_since, self.instance.image.start))

    def add_gap(self, gap: Gap, hot: bool) -> None:
        self._windows[hot].add_gap(gap)

    def add(self, rows: Rows, hot: bool) -> None:
        """Rows of `struct gc_event`, in order."""
        if not len(rows):
            return
        self._pauses.add(rows)
        self._deferred.add(rows)
        self._add_levels(rows)
        for unit, reconciler in self._reconcilers.items():
            read = rows[rows[f"total_{unit}"] != ABSENT_WORD]
            reconciler.add_totals(read["time"], read[f"total_{unit}"])
        weighty = rows["stack"] | rows["skipped_bytes"] | rows["skipped_objects"]
        counted = rows["counted_bytes"] < ABSENT_WORD
        self._windows[hot].waiting.append(rows[(weighty != 0) | counted])
        self._observer.digest(self.instance, rows)

    def settle(self, now: int, final: bool) -> None:
        for rows in self._deferred.take_pauses():
            self._add_pauses(rows)
        for windows in self._windows.values():
            if taken := windows.take(final):
                self._add_allocations(*taken)
        horizon = min((w.horizon for w in self._windows.values() if w.horizon), default=now)
        for reconciler in self._reconcilers.values():
            self._queue.add(reconciler.settle(horizon, now, final))
        if final and self._unattributed_ns > 0:
            rest = self._events("gc_pause", 1)
            rest["time"], rest["weight"] = self._pauses.paused.end, self._unattributed_ns
            self._queue.add(rest)
            self._unattributed_ns = 0
        if final and self._was_missed():
            missed = _MISSED.format(self.instance.build.runtime.title)
            self.instance.set_problem("gc", self.instance.problems.get("gc", missed))
        if (summary := self._summary()) != self._recorded and summary.watched_ns:
            self._recorded = summary
            self._sink.emit(summary.record(summary.process, summary.runtime))

    def _was_missed(self) -> bool:
        """Whether the process exited unprobed. An image that ended by exec still has a thread."""
        image = self.instance.image
        if image.end is None or image.live_threads or self._windows[False].since:
            return False
        return image.end - image.start > _SHORTEST_LIFE_NS and self._wants("gc", image)

    def _events(self, profile: str, count: int) -> Rows:
        pid = self.instance.image.pid
        return make_events(self._queue, profile, count, pid=pid, tid=pid, stack=Unmeasured.SKIPPED)

    def _weighted(self, profile: str, rows: Rows, stacks: Rows, weights: Rows, rest: Rows) -> Rows:
        """`rest` is each row's weight that has no stack."""
        events = self._events(profile, 2 * len(rows))
        own, skipped = events[: len(rows)], events[len(rows) :]
        time = rows["pause_start" if profile == "gc_pause" else "time"]
        for half in (own, skipped):
            half["time"], half["tid"] = time, rows["tid"]
        own["stack"], own["weight"], skipped["weight"] = stacks, weights, rest
        return events[events["weight"] > 0]

    def _add_pauses(self, rows: Rows) -> None:
        weights = rows["pause_stack"], rows["pause_weight"], rows["pause_skipped"]
        events = self._weighted("gc_pause", rows, *weights)
        self._queue.add(events)
        paused = int((rows["time"] - rows["pause_start"]).sum())
        self._unattributed_ns += paused - int(events["weight"].sum())

    def _add_allocations(self, rows: Rows, scales: Rows) -> None:
        counted = rows["counted_bytes"] < ABSENT_WORD
        amounts = np.round(rows["counted_bytes"][counted] * scales[counted])
        self._reconcilers["bytes"].add_increases(rows["time"][counted], amounts)
        for unit, reconciler in self._reconcilers.items():
            weights = (np.round(rows[name] * scales) for name in (unit, f"skipped_{unit}"))
            samples = self._weighted(_PROFILES[unit], rows, rows["stack"], *weights)
            reconciler.add_samples(samples, estimated=bool((scales.astype(np.float64) > 1).any()))

    def _add_levels(self, rows: Rows) -> None:
        process = self._sink.process_id(self.instance.image)
        for field, reading in HEAP_READINGS.items():
            read = rows[rows[field] < ABSENT_WORD]
            if not len(read):
                continue
            last_of_each = np.diff(read["time"] // _READING_GAP_NS, append=np.uint64(0)) != 0
            for time, value in read[last_of_each][["time", field]].tolist():
                since_start = self._sink.since_start(time)
                self._sink.emit(Readings(since_start, process, {reading: float(value)}))
            self._levels[field] = int(read[field][-1])
            if field == "heap_bytes":
                self._peak_heap = max(self._peak_heap or 0, int(read[field].max()))

    def _summary(self) -> GcSummary:
        build, rare, hot = self.instance.build, self._windows[False], self._windows[True]
        sampling = hot if hot.watched_ns else rare
        born = self.instance.image.start
        late = max(0, rare.since - born) if born > self._sink.start else 0
        return GcSummary(
            pid=self.instance.image.pid,
            process=self._sink.process_id(self.instance.image),
            runtime=build.runtime.name,
            title=build.title,
            watched_ns=rare.watched_ns + late,
            late_ns=late,
            armed_ns=rare.armed_ns,
            paused_ns=self._pauses.paused.nanoseconds,
            generations=list(self._pauses.generations),
            heap_bytes=self._levels.get("heap_bytes"),
            peak_heap_bytes=self._peak_heap,
            live_bytes=self._levels.get("live_bytes"),
            allocated_bytes=self._reconcilers["bytes"].recorded or None,
            allocated_objects=self._reconcilers["objects"].recorded or None,
            allocation_coverage=sampling.armed_ns / max(1, sampling.watched_ns),
            allocation=self._plan.allocation,
        )
