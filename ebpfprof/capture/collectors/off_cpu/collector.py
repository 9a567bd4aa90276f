"""Says which processes' waits are timed, and carries those to the recording."""

import time

from ebpfprof.capture.collectors.collector import Collector
from ebpfprof.capture.collectors.intervals import intervals_of, record_intervals
from ebpfprof.capture.collectors.off_cpu.attribution import Attribution
from ebpfprof.capture.collectors.off_cpu.extremes import Extremes
from ebpfprof.capture.collectors.off_cpu.pacing import WaitPacing
from ebpfprof.capture.collectors.off_cpu.scheduler import BLOCKED, LOCKED, QUEUED, Scheduler, Watch
from ebpfprof.capture.context import Context
from ebpfprof.capture.process.images import Image
from ebpfprof.common.collectors import LOCKS, OFF_CPU

_REVIEW_NS = 200 * 10**6
_PARTS = {"offcpu": BLOCKED, "runqueue": QUEUED, "lock_wait": LOCKED}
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
        self._loaded: tuple[Scheduler, WaitPacing] | None = None
        self._watches: dict[int, Watch] = {}
        self._attributions = {profile: Attribution(part) for profile, part in _PARTS.items()}
        self._extremes = Extremes(context)
        self._started = self._newcomers = False
        self._swept_at = self._newcomers_swept_at = 0
        if not context.system_wide:
            self._load()

    @property
    def needs_fast_poll(self) -> bool:
        return bool(self._watches)

    def image_changed(self, image: Image) -> None:
        current = self.context.images.current(image.pid)
        watch, before = self._watch_of(current), self._watches.get(image.pid, Watch(0))
        if watch == before:
            return
        scheduler = self._load()[0]
        if current and before and self._started:
            self._sweep(last=True)
        if watch:
            self._watches[image.pid] = watch
        else:
            del self._watches[image.pid]
        if self.context.system_wide:
            if watch:
                scheduler.watched.put(image.pid, watch)
            else:
                scheduler.watched.delete(image.pid)
            self._newcomers |= bool(watch)
            if current and before and self._started:
                self._sweep()
            self._sweep_newcomers(time.monotonic_ns())

    def start(self) -> None:
        self._started = True
        if self._watches or not self.context.system_wide:
            self._attach()

    def poll(self, now: int) -> None:
        if not (self._loaded and self._started):
            return
        scheduler, pacing = self._loaded
        scheduler.read()
        if self._watches and not (scheduler.live or scheduler.paused):
            self._attach()
        elif self._watches and now - pacing.reviewed_at > _REVIEW_NS:
            affordable = pacing.review(now)
            if affordable and scheduler.paused:
                self._sweep(resuming=True)
            elif scheduler.live and not affordable:
                self.context.sink.notice("off_cpu.paused", _PAUSED)
                scheduler.pause()
                self._account(paused=False)
        self._sweep_newcomers(now)

    def tick(self, now: int) -> None:
        if not (self._loaded and self._started):
            return
        scheduler = self._loaded[0]
        if scheduler.live or scheduler.paused:
            self._sweep()
        if not self._watches and self.context.system_wide:
            scheduler.detach()
        if scheduler.crowded:
            self.context.sink.notice(
                "off_cpu.crowded",
                f"Waits are timed for at most {scheduler.most_threads:,} threads at once, and "
                "those of the others are missing. Watch fewer processes.",
            )

    def stop(self) -> None:
        started, self._started = self._started, False
        if self._loaded:
            try:
                if started and (self._loaded[0].live or self._loaded[0].paused):
                    self._sweep(last=True)
            finally:
                self._loaded[0].detach()

    def _watch_of(self, image: Image | None) -> Watch:
        settings, wants = self.context.settings, self.context.wants
        off_cpu = image and settings[OFF_CPU] and wants("off_cpu", image)
        locks = image and settings[LOCKS] and wants("locks", image)
        return Watch((Watch.OFF_CPU if off_cpu else 0) | (Watch.LOCKS if locks else 0))

    def _load(self) -> tuple[Scheduler, WaitPacing]:
        if self._loaded is None:
            settings = self.context.settings
            of_all = Watch.OFF_CPU if settings[OFF_CPU] else Watch.LOCKS
            scheduler = Scheduler(self.context.bpf, of_all, any_number=not settings.max_overhead)
            self.watch(scheduler.ring.fd)
            self._loaded = scheduler, WaitPacing(self.context, self.name, scheduler)
        return self._loaded

    def _attach(self) -> None:
        scheduler, pacing = self._load()
        self._swept_at = time.monotonic_ns()
        pacing.review(self._swept_at)
        scheduler.attach()
        self._sweep()

    def _sweep_newcomers(self, now: int) -> None:
        """Their sleeping threads count from the first sweep. A crowd of them shares one."""
        scheduler = self._load()[0]
        due = self._newcomers and now - self._newcomers_swept_at > _REVIEW_NS
        if due and (scheduler.live or scheduler.paused):
            self._newcomers_swept_at = now
            self._sweep()

    def _sweep(self, *, last: bool = False, resuming: bool = False) -> None:
        scheduler, self._newcomers = self._load()[0], False
        paused = scheduler.paused
        scheduler.sweep(last=last)
        if resuming:
            scheduler.attach()
        self._account(paused=paused)

    def _account(self, *, paused: bool) -> None:
        records, now = self._load()[0].take(), time.monotonic_ns()
        length, self._swept_at = now - self._swept_at, now
        for profile, attribution in self._attributions.items():
            intervals = attribution.intervals(records, length, paused=paused)
            record_intervals(self.context, profile, intervals)
        for counter in ("wakeups", "preemptions"):
            counted = records[(records["watch"] & Watch.OFF_CPU != 0) & (records[counter] > 0)]
            counted["start"] = counted["end"]
            record_intervals(self.context, counter, intervals_of(counted, counted[counter]))
        self._extremes.add(records, now)
