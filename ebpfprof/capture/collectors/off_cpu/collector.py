"""Decides which processes' waits are timed, and records those waits."""

import functools
import time

from ebpfprof.capture.collectors.collector import Collector
from ebpfprof.capture.collectors.intervals import intervals_of, record_intervals
from ebpfprof.capture.collectors.off_cpu.attribution import WaitAttribution
from ebpfprof.capture.collectors.off_cpu.longest import LongestWaits
from ebpfprof.capture.collectors.off_cpu.scheduler import Scheduler, Watch
from ebpfprof.capture.context import Context
from ebpfprof.capture.process.images import Image
from ebpfprof.common.collectors import LOCKS, OFF_CPU

_REVIEW_NS = 200 * 10**6
_PARTS = {"offcpu": "blocked", "runqueue": "queued", "lock_wait": "locked"}
_PAUSED = (
    "Threads switch too often for every wait to be timed within --max-overhead, so the scheduler "
    "is watched only part of the time. Off-CPU and run-queue totals are the kernel's own; their "
    "stacks and the time spent waiting for locks are estimates, and a long wait can be missed."
)


class OffCpuCollector(Collector):
    """Also times the lock waits of `--locks`."""

    name = "off_cpu"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._watches: dict[int, int] = {}
        """The `enum watch` of each PID."""
        self._attributions = {profile: WaitAttribution(part) for profile, part in _PARTS.items()}
        self._longest = LongestWaits(context)
        self._started = self._attached = self._newcomers = False
        self._swept_at = self._newcomers_swept_at = 0

    @property
    def needs_fast_poll(self) -> bool:
        return bool(self._watches)

    def image_changed(self, image: Image) -> None:
        current = self.context.images.current(image.pid)
        watch, before = self._watch_of(current), self._watches.get(image.pid, Watch.NONE)
        if watch == before:
            return
        watched, switched = self._scheduler.watched, current and before and self._started
        if switched:
            self._sweep(last=True)
        if watch:
            self._watches[image.pid] = watch
        else:
            del self._watches[image.pid]
        if self.context.system_wide:
            if watch:
                watched.put(image.pid, watch)
            else:
                watched.delete(image.pid)
            self._newcomers |= bool(watch)
            if switched:
                self._sweep()
            self._sweep_newcomers(time.monotonic_ns())

    def start(self) -> None:
        self._started = True
        if self._watches or not self.context.system_wide:
            self._attach()

    def poll(self, now: int) -> None:
        if self._attached:
            self._scheduler.ring.read()
            if self._watches and now - self._scheduler.reviewed_at > _REVIEW_NS:
                self._review(now)
            self._sweep_newcomers(now)
        elif self._started and self._watches:
            self._attach()

    def tick(self, now: int) -> None:
        if not self._attached:
            return
        self._sweep()
        if not self._watches and self.context.system_wide:
            self._detach()
        if self._scheduler.crowded:
            self.context.sink.notice(
                "off_cpu.crowded",
                f"Waits are timed for at most {self._scheduler.most_threads:,} threads at once, "
                "and those of the others are missing. Watch fewer processes.",
            )

    def stop(self) -> None:
        self._started = False
        if self._attached:
            try:
                self._sweep(last=True)
            finally:
                self._detach()

    @functools.cached_property
    def _scheduler(self) -> Scheduler:
        """Loaded when the first process is to be watched."""
        of_all = Watch.ALL if self.context.settings[OFF_CPU] else Watch.LOCKS
        scheduler = Scheduler(self.context, self.name, of_all)
        self.watch(scheduler.ring.fd)
        return scheduler

    def _watch_of(self, image: Image | None) -> int:
        settings, wants = self.context.settings, self.context.wants
        off_cpu = image and settings[OFF_CPU] and wants("off_cpu", image)
        locks = image and settings[LOCKS] and wants("locks", image)
        return int(Watch.ALL if off_cpu else Watch.LOCKS if locks else Watch.NONE)

    def _attach(self) -> None:
        self._scheduler.review(time.monotonic_ns())
        self._attached, self._swept_at = True, self._scheduler.reviewed_at
        self._scheduler.attach()
        self._sweep()

    def _detach(self) -> None:
        self._attached = False
        self._scheduler.detach()

    def _review(self, now: int) -> None:
        """Pauses or resumes the timing of waits, as the budget allows."""
        affordable = self._scheduler.review(now)
        if affordable and self._scheduler.paused:
            self._sweep(resuming=True)
        elif self._scheduler.live and not affordable:
            self.context.sink.notice("off_cpu.paused", _PAUSED)
            self._scheduler.pause()
            self._record(paused=False)

    def _sweep_newcomers(self, now: int) -> None:
        """A new process's sleeping threads count from its first sweep. Many can share one sweep."""
        if self._attached and self._newcomers and now - self._newcomers_swept_at > _REVIEW_NS:
            self._newcomers_swept_at = now
            self._sweep()

    def _sweep(self, *, last: bool = False, resuming: bool = False) -> None:
        self._newcomers, paused = False, self._scheduler.paused
        self._scheduler.sweep(last=last)
        if resuming:
            self._scheduler.attach()
        self._record(paused=paused)

    def _record(self, *, paused: bool) -> None:
        records, now = self._scheduler.ring.take(), time.monotonic_ns()
        length, self._swept_at = now - self._swept_at, now
        for profile, attribution in self._attributions.items():
            intervals = attribution.intervals(records, length, paused=paused)
            record_intervals(self.context, profile, intervals)
        for counter in ("wakeups", "preemptions"):
            counted = records[(records["watch"] == Watch.ALL) & (records[counter] > 0)]
            counted["start"] = counted["end"]
            record_intervals(self.context, counter, intervals_of(counted, counted[counter]))
        self._longest.add(records, now)
