"""The base of the collectors that use uprobes. It follows the targets and chooses their probes."""

import contextlib
import os
import time
from typing import ClassVar

from ebpfprof.capture.collectors.collector import Collector
from ebpfprof.capture.collectors.records import RingReader
from ebpfprof.capture.collectors.schedules import ScheduleSet
from ebpfprof.capture.context import Context
from ebpfprof.capture.kernel.bpf import BpfObject
from ebpfprof.capture.probes.moved_code import Exclusion
from ebpfprof.capture.probes.probe import (
    CannotProbe,
    Gap,
    Pacing,
    PauseReason,
    Probe,
    Window,
)
from ebpfprof.capture.probes.probed_process import ProbedProcess
from ebpfprof.capture.probes.programs import LoadOptions, ProbePrograms
from ebpfprof.capture.probes.schedule import Schedule
from ebpfprof.capture.probes.search import SiteSearch
from ebpfprof.capture.process import procfs
from ebpfprof.capture.process.binaries import Binary
from ebpfprof.capture.process.images import Image
from ebpfprof.capture.sink import as_text
from ebpfprof.worker.jobs.sites import FindSites, Sites

_START_SECONDS = 60
_STOP_SECONDS = 2
_TOO_IDLE = (
    "The target used too little CPU for --max-overhead to pay for any {name} probe. Profile it "
    "under load, or give --max-overhead off."
)
_TOO_LATE = " were not yet set when the run ended, so they measured nothing. Profile for longer."
_TOO_YOUNG = (
    "Some processes ended within half a second, before their allocations and locks were probed, so "
    "those profiles lack them. `ebpfprof run --max-overhead off` probes them at once."
)


class ProbeCollector(Collector):
    searches_binaries = True
    pacing: ClassVar[Pacing] = Pacing()
    divisible: ClassVar[bool] = False
    """Its figures hold without some of its probes. Otherwise all are withheld if one must be."""
    niche: ClassVar[bool] = False
    """Few programs have its functions, so a search that was cut short is not worth a notice."""

    def wanted(self) -> FindSites:
        raise NotImplementedError

    def choose(self, image: Image, found: dict[Binary, Sites]) -> list[Probe]:
        """The executable comes first in `found`. Called again whenever that may have changed."""
        raise NotImplementedError

    def load_options(self) -> LoadOptions:
        return LoadOptions()

    def loaded(self, bpf: BpfObject) -> None:
        """Called once, when the first target needs the BPF object."""

    def collect(self, now: int) -> None:
        """Called at each tick, once the BPF object is loaded."""

    def window_closed(self, window: Window) -> None:
        pass

    def missed(self, gap: Gap) -> None:
        """No window has opened for a long time, or none did before the end."""

    def gave_up(self, image: Image, reason: str) -> None:
        self.context.sink.notice(
            f"probes.{self.name}.stopped",
            f"The {self.name} probes on process {image.pid} are off: {reason}.",
        )

    def paused(self, image: Image, why: PauseReason) -> None:
        self.context.sink.notice(f"probes.{why.name.lower()}", why.value.format(pid=image.pid))

    def withheld(self, image: Image, exclusion: Exclusion) -> None:
        """The process copies, or may copy, code that was to be probed. Called repeatedly."""
        key = f"probes.{self.name}.withheld.{as_text(image.name)}"
        what = f"{'Some of what' if self.divisible else 'What'} the {self.name} probes measure was"
        self.notice_once(key, exclusion.sentence(what, image))

    def notice_once(self, key: str, text: str) -> None:
        if self._notices.get(key) != text:
            self._notices[key] = text
            self.context.sink.notice(key, text)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.watch(self._wakeup)
        context.moved_code.on_progress.append(self._wake)
        self._notices: dict[str, str] = {}
        self._search: SiteSearch | None = None
        self._probe_programs: ProbePrograms | None = None
        self.ring: RingReader | None = None
        self._probed: dict[int, ProbedProcess] = {}
        self._undecided: set[ProbedProcess] = set()
        self._too_idle: set[ProbedProcess] = set()
        self._schedules = ScheduleSet(context, self.name, self.pacing)
        self._started = self.stopped = self._missed_one = False

    @property
    def is_loaded(self) -> bool:
        return self._probe_programs is not None

    @property
    def bpf(self) -> BpfObject:
        return self._programs().bpf

    def windowed(self, image: Image) -> bool:
        process = self._probed.get(image.pid)
        return bool(process and process.schedule and process.schedule.windowed)

    def search(self, binaries: list[Binary]) -> dict[Binary, Sites] | None:
        """None until the worker has searched them all."""
        self._search = self._search or SiteSearch(self.wanted(), self.context.worker, self._wake)
        return self._search.results(binaries)

    @property
    def prepared(self) -> bool:
        schedules = self._schedules.running
        return not self._undecided and all(s.not_before or s.live.is_set() for s in schedules)

    @property
    def needs_fast_poll(self) -> bool:
        if not self.prepared:
            return True
        if self.context.system_wide:
            return any(s.windowed and not s.ending for s in self._schedules.running)
        return self.is_loaded

    def image_changed(self, image: Image) -> None:
        if self.stopped:
            return
        context, process = self.context, self._probed.get(image.pid)
        current = context.images.current(image.pid)
        wanted = current is None or context.wants(self.name, current)
        if process and not (process.follow(context.images) and wanted):
            if process.died_young:
                context.sink.notice("probes.young", _TOO_YOUNG)
            self._missed_one |= process.image.end is not None and self._is_late_for(process)
            process.end()
            self._undecided.discard(self._probed.pop(image.pid))
        if current and wanted:
            if image.pid not in self._probed:
                older = current.name and (not self._started or current.start <= context.sink.start)
                cpu = procfs.cpu_nanoseconds(image.pid) if older else None
                self._probed[image.pid] = ProbedProcess(
                    current, context.moved_code, self.divisible, cpu
                )
            self._decide(self._probed[image.pid])

    def start(self) -> None:
        self._started, deadline = True, time.monotonic() + _START_SECONDS
        for process in self._probed.values():
            self._apply(process)
        for schedule in self._schedules.running:
            schedule.live.wait(max(0, deadline - time.monotonic()))

    def poll(self, now: int) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._wakeup)
        for process in list(self._undecided):
            self._decide(process)
        waiting, self._too_idle = self._too_idle, set()
        for process in waiting:
            if self._probed.get(process.image.pid) is process:
                self._apply(process)
        self._drain()
        if self.ring:
            self.ring.read()

    def tick(self, now: int) -> None:
        self._drain()
        for process in list(self._probed.values()):
            if process.finished_start_up(now) or process.needs_review:
                self._decide(process)
        self._schedules.tick()
        while self._search and self._search.failures:
            binary, reason = self._search.failures.pop()
            after = f" could not be searched for functions to probe: {reason}."
            self.context.sink.notice_about(binary.name, f"probes.search.{reason}", "", after)
        if self._probe_programs:
            self.context.arming.request(self._probe_programs.forget_released)
            self.collect(now)

    def stop(self) -> None:
        schedules = self._schedules
        was_live = schedules.ever_reported or any(s.live.is_set() for s in schedules.running)
        if self._too_idle and not schedules.ever_began and not self.context.system_wide:
            self.context.sink.notice(f"probes.{self.name}.idle", _TOO_IDLE.format(name=self.name))
        elif not was_live and (
            self._missed_one or any(map(self._is_late_for, self._probed.values()))
        ):
            self._note_lateness()
        self.stopped, deadline = True, time.monotonic() + _STOP_SECONDS
        self._undecided.clear()
        for schedule in schedules.running:
            schedule.end()
        for schedule in schedules.running:
            schedule.over.wait(max(0, deadline - time.monotonic()))

    def ended_too_soon(self) -> None:
        if not self.niche:
            self._note_lateness()

    def _note_lateness(self) -> None:
        self.context.sink.notice_about(self.name, "probes.late", "The probes for ", _TOO_LATE)

    def _is_late_for(self, process: ProbedProcess) -> bool:
        """Whether a process that ran before us is still waiting for its search or first window."""
        if process.cpu_at_attach is None or process.given_up:
            return False
        if process.schedule:
            return not process.schedule.live.is_set()
        likely = bool(process.chosen) or (process.searched is None and not self.niche)
        return likely and process in self._undecided

    def _wake(self, *_: object) -> None:
        os.eventfd_write(self._wakeup, 1)

    def _programs(self) -> ProbePrograms:
        if self._probe_programs is None:
            arming, options = self.context.arming, self.load_options()
            attach_type = arming.multi.attach_type if arming.multi else 0
            arming.calibration.add_done_callback(self._wake)
            name = options.name or self.name
            self._probe_programs = programs = ProbePrograms(
                self.context.bpf, name, options, attach_type
            )
            arming.watch(programs.alarms.fd, lambda: self._schedules.raise_alarms(programs))
            if options.ring:
                self.ring = RingReader(programs.bpf, *options.ring)
                self.watch(self.ring.fd)
            self.loaded(programs.bpf)
        return self._probe_programs

    def _decide(self, process: ProbedProcess) -> None:
        """Chooses its probes. It stays undecided until the search and the calibration are over."""
        if self.stopped or process.given_up:
            self._undecided.discard(process)
            return
        self._undecided.add(process)
        process.drop_unsafe()
        self._apply(process)
        if (found := self.search(process.binaries())) is None:
            return
        hazard = self.context.arming.calibrated.return_hazard
        if process.searched != (basis := (process.image, list(found), hazard)):
            process.searched, process.chosen = basis, self.choose(process.image, found)
        if process.chosen:
            self._programs().provide(process.chosen)
            if process.image.name:
                self.context.unwinder.activate(process.image)
            if not self.context.arming.calibration.done():
                return
            if hazard != self.context.arming.calibrated.return_hazard:
                self._decide(process)
                return
        if process.adopt_choice():
            self._undecided.discard(process)
            self._apply(process)
            if process.exclusion and process.image.name:
                self.withheld(process.image, process.exclusion)

    def _apply(self, process: ProbedProcess) -> None:
        """Hands the process's probes to its schedule, which begins or ends here if need be."""
        if not self._started or self.stopped or process.given_up:
            return
        if not process.probes:  # Windows without probes would count as observed time.
            if process.schedule and not process.has_own_probes:
                self._schedules.unprobed_until[process.image] = time.monotonic_ns()
            process.end()
            process.schedule = None
        elif process.schedule or self._schedules.can_afford(process):
            try:
                process.schedule = process.schedule or self._schedules.begin(
                    process, self._programs()
                )
            except CannotProbe as refusal:
                self._give_up(process, str(refusal))
            else:
                process.schedule.set_probes(process.probes)
        else:
            self._too_idle.add(process)

    def _give_up(self, process: ProbedProcess, reason: str) -> None:
        process.given_up = True
        self.gave_up(process.image, reason)

    def _drain(self) -> None:
        for event in self._schedules.take_events():
            match event:
                case Window():
                    self.window_closed(event)
                case Gap():
                    self.missed(event)
                case (schedule, PauseReason() as why):
                    self.paused(schedule.image, why)
                case (schedule, CannotProbe() as error):
                    self._failed(schedule, str(error))
                case (schedule, OSError() as error):
                    self._failed(schedule, f"the kernel refused one: {error.strerror}")
                case (_, Exception() as error):
                    raise error

    def _failed(self, schedule: Schedule, reason: str) -> None:
        process = self._probed.get(schedule.image.pid)
        if process and process.schedule is schedule:
            self._give_up(process, reason)
