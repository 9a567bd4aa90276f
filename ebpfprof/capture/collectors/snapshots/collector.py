"""Has the worker take the snapshots that are due, and records the results."""

import itertools
import time
from functools import partial

import numpy as np

from ebpfprof.capture.collectors.collector import Collector
from ebpfprof.capture.collectors.snapshots import schedule
from ebpfprof.capture.collectors.snapshots.profile import HeldProfile
from ebpfprof.capture.collectors.snapshots.schedule import Schedule, Watched
from ebpfprof.capture.context import Context
from ebpfprof.capture.process import procfs, snapshots
from ebpfprof.capture.process.images import Image
from ebpfprof.capture.process.snapshot_feed import SnapshotWatcher
from ebpfprof.common import text
from ebpfprof.common.collectors import HEAP
from ebpfprof.common.snapshots import Snapshot
from ebpfprof.common.units import SECOND
from ebpfprof.recording.memory_facts import LatestSnapshot
from ebpfprof.worker.client import Worker
from ebpfprof.worker.job import Failure
from ebpfprof.worker.jobs.snapshot import Taken

_IDLE_WORKER_NS = 60 * SECOND
_MOST_FAILURES = 2
_LONG_WAIT_NS = 8 * SECOND
_UNFINISHED = (
    "the run ended before a snapshot did; watch for longer with -d, or use `ebpfprof memory`"
)

_Offers = list[tuple[SnapshotWatcher, int]]
"""Each watcher, with the number of its addresses."""


class SnapshotCollector(Collector):
    name = "snapshots"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        usual = schedule.DAEMON if context.system_wide else schedule.ATTACHED
        self._schedule = Schedule[Image](schedule.LEAKS if context.settings.leak_hunt else usual)
        self._stopped = context.settings[HEAP] == "off" and not context.system_wide
        self._worker: Worker | None = None
        self._known_to_worker: set[int] = set()
        self._profile = HeldProfile(context)
        self._looked_at = self._used_at = 0

    @property
    def needs_fast_poll(self) -> bool:
        return bool(self._worker and self._worker.busy)

    def poll(self, now: int) -> None:
        if self._worker:
            self._worker.pump()
        if self._stopped or self.needs_fast_poll or not (image := self._schedule.next(now)):
            return
        if image.end is None and self.context.may_read(image):
            self._take(image, self._schedule.watched[image], now)
        else:
            self._schedule.watched[image].series = None

    def tick(self, now: int) -> None:
        if self.context.system_wide:
            self._profile.forget_ended()
        if self._stopped or now < self._looked_at + self._schedule.pace.look_ns - SECOND // 2:
            return
        self._looked_at = now
        running = (image for image in self.context.images if image.end is None and image.name)
        sizes = {image: snapshots.anonymous_bytes(image.any_thread) for image in running}
        self._schedule.look(
            now, {i: size for i, size in sizes.items() if size}, self.context.may_read
        )
        if not self.needs_fast_poll and now > self._used_at + _IDLE_WORKER_NS:
            self._close_worker()

    def stop(self) -> None:
        if not self._stopped:
            self._mention_unseen()
        self._stopped = True
        self._close_worker()

    def _take(self, image: Image, watched: Watched, now: int) -> None:
        context, pid, tid, self._used_at = self.context, image.pid, image.any_thread, now
        if self._worker is None:
            self._worker, self._known_to_worker = snapshots.snapshot_worker(), set()
            self.watch(self._worker.fileno())
        began = time.thread_time_ns()
        try:
            binaries = snapshots.mapped_binaries(pid, tid, context.binaries)
            with snapshots.snapshot_job(pid, tid, watched.number, binaries) as (job, files):
                # An exit is reported late, and the PID may be another's by now.
                if (procfs.age_nanoseconds(pid) or 0) < now - image.start:
                    return
                offers: _Offers = []
                for watcher in context.snapshots.watchers:
                    offers.append((watcher, len(own := watcher.addresses(image))))
                    job.watched = np.append(job.watched, own)
                    job.watched_sizes = np.append(job.watched_sizes, watcher.sizes() + 0 * own)
                    job.inquiries += watcher.inquiries(image)
                self._worker.submit(job, files, partial(self._done, image, watched, now, offers))
                context.snapshots.worker_pid = self._worker.pid
        except PermissionError:
            self._fail(image, watched, "the profiler may not read them")
        except OSError:
            pass  # It has exited.
        self._schedule.spend(now, time.thread_time_ns() - began)

    def _done(
        self,
        image: Image,
        watched: Watched,
        began: int,
        offers: _Offers,
        taken: Taken | Failure | None,
    ) -> None:
        spent = taken.snapshot.cpu_ns if isinstance(taken, Taken) else time.monotonic_ns() - began
        self._schedule.spend(began, spent)
        if isinstance(taken, Failure):
            self._fail(image, watched, taken.reason)
        elif taken and image.end is None and (series := watched.series):
            is_first = watched.number not in self._known_to_worker
            self._known_to_worker.add(watched.number)
            if is_first and series.times and taken.snapshot.awaits_second:
                watched.due = began  # A new worker knows nothing of the snapshots before.
                return
            self._record(image, watched, taken.snapshot, taken.read_at_ns)
            placed, rising = iter(taken.placed), series.rising()
            for watcher, count in offers if series.has_latest else ():
                watcher.taken(image, taken, list(itertools.islice(placed, count)), rising)

    def _record(self, image: Image, watched: Watched, snapshot: Snapshot, when: int) -> None:
        series = watched.series
        assert series
        sink, watched.failures = self.context.sink, 0
        process, time_ns = sink.process_id(image), sink.since_start(when)
        series.add(time_ns, snapshot)
        if not series.has_latest:
            sink.notice(
                "snapshots.unread", " ".join(["Some snapshots were left out.", *snapshot.problems])
            )
            return
        if not series.last_is_torn:
            sink.emit(LatestSnapshot(process, time_ns, snapshot).record(process))
            self._profile.forget_ended()
            self._profile.add(image, snapshot, time_ns)
        sink.emit(series.history(process).record(process))
        if self.context.system_wide:
            self._schedule.end_if_settled(watched, when)

    def _fail(self, image: Image, watched: Watched, why: str) -> None:
        watched.failures += 1
        if watched.failures >= _MOST_FAILURES and image.end is None:
            if watched.series and watched.series.times:
                self.context.sink.notice("snapshots.failed", f"Snapshots had to stop: {why}.")
            else:
                self._record_unread(image, why)
            watched.series, watched.given_up = None, True

    def _record_unread(self, image: Image, why: str) -> None:
        if rss := snapshots.resident_parts(image.any_thread):
            sink = self.context.sink
            process, time_ns = sink.process_id(image), sink.since_start(time.monotonic_ns())
            sink.emit(LatestSnapshot(process, time_ns, snapshots.unread(rss, why)).record(process))

    def _mention_unseen(self) -> None:
        long_ago = time.monotonic_ns() - _LONG_WAIT_NS
        for image, watched in self._schedule.watched.items():
            waiting = watched.series and not watched.series.times and watched.began < long_ago
            if waiting and image.end is None and not self.context.system_wide:
                self._record_unread(image, _UNFINISHED)
        if count := len(self._schedule.left_out):
            self.context.sink.notice(
                "snapshots.crowded",
                f"Only the {schedule.MOST_SERIES} processes that grew most got snapshots, and not "
                f"{text.counted(count, 'other')}. To see one of those, give its PID.",
            )

    def _close_worker(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = self.context.snapshots.worker_pid = None
