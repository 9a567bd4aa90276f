"""Decides when to take a snapshot of which process, and records the results."""

import itertools
import os
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ebpfprof.capture.collectors.collector import Collector
from ebpfprof.capture.collectors.snapshots.growth import GrowthWatch
from ebpfprof.capture.collectors.snapshots.profile import HeldProfile
from ebpfprof.capture.collectors.snapshots.series import Series
from ebpfprof.capture.context import Context
from ebpfprof.capture.process import procfs, snapshots
from ebpfprof.capture.process.images import Image
from ebpfprof.common.collectors import HEAP
from ebpfprof.common.snapshots import Snapshot
from ebpfprof.common.units import SECOND
from ebpfprof.recording.memory_facts import LatestSnapshot
from ebpfprof.worker.client import Worker
from ebpfprof.worker.job import Failure
from ebpfprof.worker.jobs.snapshot import Taken


class Pace(NamedTuple):
    interval_ns: int
    """The shortest time between two snapshots of a process."""
    duty: float
    """The share of one core that snapshots may take."""
    look_ns: int
    """How often the processes' sizes are read."""
    least_growth: int
    """In each half of some time. With 0, every target gets snapshots."""


_LEAKS = Pace(SECOND * 3 // 2, 0.5, SECOND, 0)
_ATTACHED = Pace(SECOND * 3 // 2, 0.1, SECOND, 32 << 10)
_DAEMON = Pace(15 * SECOND, 0.01, 15 * SECOND, 1 << 20)
_INTERVALS_IN_SPAN = 16
_LONGEST_INTERVAL_NS = 3600 * SECOND
_SAVED_NS = 20 * SECOND
"""For how long the duty may be saved up."""
_IDLE_WORKER_NS = 60 * SECOND
_FEWEST_TO_END = 12
_MOST_SERIES = 16
_MOST_FAILURES = 2


@dataclass
class _Watched:
    growth: GrowthWatch
    series: Series | None = None
    due: int = 0
    began: int = 0
    failures: int = 0
    number: int = field(default_factory=itertools.count(1).__next__)


class SnapshotCollector(Collector):
    name = "snapshots"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        settings = context.settings
        self._pace = _LEAKS if settings.leak_hunt else _DAEMON if context.system_wide else _ATTACHED
        self._stopped = settings[HEAP] == "off" and not context.system_wide
        self._watched: dict[Image, _Watched] = {}
        self._worker: Worker | None = None
        self._profile = HeldProfile(context)
        self._looked_at = self._used_at = 0
        self._rested_at = 0
        """When the CPU time of the snapshots so far has been earned."""

    @property
    def needs_fast_poll(self) -> bool:
        return bool(self._worker and self._worker.busy)

    def poll(self, now: int) -> None:
        if self._worker:
            self._worker.pump()
        if not (self._stopped or self.needs_fast_poll) and now >= self._rested_at:
            due = (i for i, w in self._watched.items() if w.series and w.due <= now and not i.end)
            if image := min(due, key=lambda image: self._watched[image].due, default=None):
                self._take(image, now)

    def tick(self, now: int) -> None:
        self._profile.forget_ended()
        if self._stopped or now < self._looked_at + self._pace.look_ns - SECOND // 2:
            return
        self._looked_at, pace = now, self._pace
        known, self._watched = self._watched, {}
        for image in self.context.images:
            if image.end is None and (size := snapshots.anonymous_bytes(image.any_thread)):
                new = _Watched(GrowthWatch(2 * pace.look_ns, pace.least_growth))
                watched = self._watched[image] = known.get(image, new)
                watched.growth.add(now, size)
        room = _MOST_SERIES - sum(1 for watched in self._watched.values() if watched.series)
        waiting = (item for item in self._watched.items() if self._should_begin(*item))
        fastest = sorted(waiting, key=lambda item: -item[1].growth.gain_since(0))
        for _, watched in fastest[:room]:
            watched.series, watched.began, watched.due = Series(), now, now
        if not self.needs_fast_poll and now > self._used_at + _IDLE_WORKER_NS:
            self._close_worker()

    def stop(self) -> None:
        self._stopped = True
        self._close_worker()

    def _should_begin(self, image: Image, watched: _Watched) -> bool:
        if watched.series or watched.failures >= _MOST_FAILURES or not image.name:
            return False
        if self._pace.least_growth and not watched.growth.grows:
            return False
        ours = os.getpid() in (image.pid, procfs.stat(image.pid).parent)
        return not (ours and self.context.system_wide)

    def _take(self, image: Image, now: int) -> None:
        context, watched = self.context, self._watched[image]
        interval = max(self._pace.interval_ns, (now - watched.began) // _INTERVALS_IN_SPAN)
        watched.due, self._used_at = now + min(interval, _LONGEST_INTERVAL_NS), now
        pid, tid, watchers = image.pid, image.any_thread, context.snapshots.watchers.copy()
        if self._worker is None:
            self._worker = snapshots.snapshot_worker()
            self.watch(self._worker.fileno())
        try:
            binaries = snapshots.mapped_binaries(pid, tid, context.binaries)
            with snapshots.snapshot_job(pid, tid, watched.number, binaries) as (job, files):
                # An exit is reported late, and the PID may be another's by now.
                if (procfs.age_nanoseconds(pid) or 0) < now - image.start:
                    return
                offered = [watcher.addresses(image) for watcher in watchers]
                job.watched = np.concatenate([job.watched, *offered])
                sizes = (w.sizes() + 0 * own for w, own in zip(watchers, offered, strict=True))
                job.watched_sizes = np.concatenate([job.watched_sizes, *sizes])
                job.inquiries = [each for own in watchers for each in own.inquiries(image)]

                def done(taken: Taken | Failure | None) -> None:
                    whole = isinstance(taken, Taken) and taken.snapshot.cpu_ns
                    spent = whole or time.monotonic_ns() - now
                    earned = max(self._rested_at, now - _SAVED_NS)
                    self._rested_at = earned + round(spent / self._pace.duty)
                    if isinstance(taken, Failure):
                        self._fail(image, watched, snapshots.unread(job.rss, taken.reason))
                    elif taken and image.end is None and (series := watched.series):
                        self._record(image, watched, series, taken.snapshot, taken.read_at_ns)
                        placed, rising = iter(taken.placed), series.rising()
                        for watcher, own in zip(watchers, offered, strict=True):
                            answers = list(itertools.islice(placed, len(own)))
                            watcher.taken(image, taken, answers, rising)

                self._worker.submit(job, files, done)
                context.snapshots.worker_pid = self._worker.pid
        except PermissionError:
            if rss := snapshots.resident_parts(tid):
                self._fail(image, watched, snapshots.unread(rss, "the profiler may not read them"))
        except OSError:
            pass  # It has exited.

    def _record(
        self, image: Image, watched: _Watched, series: Series, snapshot: Snapshot, when: int
    ) -> None:
        sink = self.context.sink
        process, time_ns = sink.process_id(image), sink.since_start(when)
        series.add(time_ns, snapshot)
        if not series.last_is_torn:
            sink.emit(LatestSnapshot(process, time_ns, snapshot).record(process))
            self._profile.add(image, snapshot, time_ns)
        sink.emit(series.history(process).record(process))
        watched.failures, least = 0, self._pace.least_growth
        settled = watched.growth.gain_since((watched.began + when) // 2) < least
        if settled and self.context.system_wide and len(series.times) >= _FEWEST_TO_END:
            watched.series, watched.growth = None, GrowthWatch(2 * self._pace.look_ns, least)

    def _fail(self, image: Image, watched: _Watched, unread: Snapshot) -> None:
        watched.failures += 1
        if watched.failures >= _MOST_FAILURES and image.end is None:
            sink, watched.series = self.context.sink, None
            process, time_ns = sink.process_id(image), sink.since_start(time.monotonic_ns())
            sink.emit(LatestSnapshot(process, time_ns, unread).record(process))

    def _close_worker(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = self.context.snapshots.worker_pid = None
