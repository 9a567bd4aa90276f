"""The base of every collector that uses uprobes. It follows the targets and pays the budget."""

import contextlib
import dataclasses
import functools
import os
import select
import time
from collections import deque
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from ebpfprof.capture.collectors.collector import Collector
from ebpfprof.capture.collectors.forks import forks_too_often
from ebpfprof.capture.collectors.settings import DEFAULT_OVERHEAD
from ebpfprof.capture.context import Context
from ebpfprof.capture.kernel.bpf import BpfObject
from ebpfprof.capture.probes.coverage import Coverage
from ebpfprof.capture.probes.moved_code import Exclusion
from ebpfprof.capture.probes.probe import (
    CannotProbe,
    Gap,
    HitCosts,
    Pacing,
    PauseReason,
    Probe,
    Window,
)
from ebpfprof.capture.probes.probed_process import ProbedProcess, has_shadow_stack
from ebpfprof.capture.probes.programs import ProbePrograms
from ebpfprof.capture.probes.schedule import ProbeEvent, Schedule
from ebpfprof.capture.probes.search import SiteSearch
from ebpfprof.capture.process import procfs
from ebpfprof.capture.process.binaries import Binary
from ebpfprof.capture.process.images import Image
from ebpfprof.capture.sink import as_text
from ebpfprof.common.units import MILLISECOND
from ebpfprof.worker.jobs.sites import FindSites, Sites

_START_SECONDS = 60
_STOP_SECONDS = 2
# Most children of a shell are gone by then, and one window would say little of them.
_MINIMUM_AGE_NS = 500 * 10**6
_DELAY_NS, _MOST_DELAY_NS = MILLISECOND, 5 * MILLISECOND
_FORKS_TOO_OFTEN = (
    "it forks so often that they would exceed --max-overhead, since a probe makes every later fork "
    "dearer. Raise that to probe it"
)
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
    object_name: ClassVar[str | None] = None
    """Of the BPF object, if it is not the collector's."""
    rare_programs: ClassVar[frozenset[str]] = frozenset()
    """The verifier is spared these until a probe needs one."""
    divisible: ClassVar[bool] = False
    """Its figures hold without some of its probes. Otherwise all are withheld if one must be."""
    niche: ClassVar[bool] = False
    """Most programs have nothing for it, so a search that was cut short is not worth a note."""

    def wanted(self) -> FindSites:
        raise NotImplementedError

    def choose(self, image: Image, found: dict[Binary, Sites]) -> list[Probe]:
        """The executable comes first in `found`. Called again whenever that may have changed."""
        raise NotImplementedError

    def pacing(self) -> Pacing:
        return Pacing()

    def load_options(self) -> dict[str, Any]:
        return {}

    def loaded(self, bpf: BpfObject) -> None:
        """The object has been loaded, because a target needs it."""

    def window_closed(self, window: Window) -> None:
        pass

    def missed(self, gap: Gap) -> None:
        """No window has opened for long, or before the end."""

    def gave_up(self, image: Image, reason: str) -> None:
        self.context.sink.notice(
            f"probes.{self.name}.stopped",
            f"The {self.name} probes on process {image.pid} are off: {reason}.",
        )

    def paused(self, image: Image, why: PauseReason) -> None:
        self.context.sink.notice(f"probes.{why.name.lower()}", why.value.format(pid=image.pid))

    def withheld(self, image: Image, exclusion: Exclusion) -> None:
        """The process may copy code that was to be probed, or has. Called again and again."""
        key = f"probes.{self.name}.withheld.{as_text(image.name)}"
        what = f"{'Some of what' if self.divisible else 'What'} the {self.name} probes measure was"
        if self._said.get(key) != (text := exclusion.sentence(what, image)):
            self._said[key] = text
            self.context.sink.notice(key, text)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._epoll = select.epoll()
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.watch(self._wakeup)
        context.moved_code.on_progress.append(self._wake)
        self._said: dict[str, str] = {}
        self._blind_until: WeakKeyDictionary[Image, int] = WeakKeyDictionary()
        self._search: SiteSearch | None = None
        self._probe_programs: ProbePrograms | None = None
        self._subjects: dict[int, ProbedProcess] = {}
        self._starting: list[Schedule] = []
        self._ending: list[Schedule] = []
        self._undecided: set[ProbedProcess] = set()
        self._earning: set[ProbedProcess] = set()
        self._probe_events: deque[ProbeEvent] = deque()
        self._coverage = Coverage(self.name, context.sink)
        self._probing = self.stopped = self._ever_began = False
        self._ever_posted = self._missed_one = False

    @property
    def is_loaded(self) -> bool:
        return self._probe_programs is not None

    @property
    def bpf(self) -> BpfObject:
        return self._programs().bpf

    @property
    def hit_costs(self) -> HitCosts:
        calibration = self.context.arming.calibrated
        return calibration.costs if calibration else HitCosts()

    def return_probe_hazard(self) -> str | None:
        """Why this host must not have return probes. `choose` is asked again if that changes."""
        calibration = self.context.arming.calibrated
        return calibration.return_hazard if calibration else None

    def windowed(self, image: Image) -> bool:
        subject = self._subjects.get(image.pid)
        return bool(subject and subject.schedule and subject.schedule.windowed)

    def search(self, binaries: list[Binary]) -> dict[Binary, Sites] | None:
        """None while the worker is at it."""
        self._search = self._search or SiteSearch(self.wanted(), self.context.worker, self._wake)
        return self._search.results(binaries)

    def watch(self, fd: int) -> None:
        """Has `poll` called while the descriptor is readable."""
        self._epoll.register(fd, select.EPOLLIN)

    @property
    def fds(self) -> list[int]:
        return [self._epoll.fileno()]

    @property
    def prepared(self) -> bool:
        return not self._undecided and all(s.not_before or s.live.is_set() for s in self._starting)

    def image_changed(self, image: Image) -> None:
        if self.stopped:
            return
        images, subject = self.context.images, self._subjects.get(image.pid)
        current = images.current(image.pid)
        wanted = current is None or self.context.wants(self.name, current)
        if subject and not (subject.follow(images) and wanted):
            if subject.died_young:
                self.context.sink.notice("probes.young", _TOO_YOUNG)
            self._missed_one |= subject.image.end is not None and self._is_late_for(subject)
            self._retire(subject)
            self._undecided.discard(self._subjects.pop(image.pid))
        if current and wanted:
            if image.pid not in self._subjects:
                self._subjects[image.pid] = new = ProbedProcess(
                    current, self.context.moved_code, self.divisible
                )
                older = not self._probing or current.start <= self.context.sink.start
                if current.name and older:
                    new.cpu_at_attach = procfs.cpu_nanoseconds(image.pid)
            self._decide(self._subjects[image.pid])

    def start(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        self._probing = True
        for subject in self._subjects.values():
            self._apply(subject)
        for schedule in self._schedules():
            schedule.live.wait(max(0, deadline - time.monotonic()))

    @property
    def needs_fast_poll(self) -> bool:
        if not self.prepared:
            return True
        if self.context.system_wide:
            return any(s.schedule and s.schedule.windowed for s in self._subjects.values())
        return self.is_loaded

    def poll(self, now: int) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._wakeup)
        for subject in list(self._undecided):
            self._decide(subject)
        earning, self._earning = self._earning, set()
        for subject in earning:
            if self._subjects.get(subject.image.pid) is subject:
                self._apply(subject)
        self._drain()

    def tick(self, now: int) -> None:
        self._drain()
        self._coverage.flush()
        for subject in list(self._subjects.values()):
            if subject.finished_start_up(now) or subject.needs_review:
                self._decide(subject)
        self._starting = [schedule for schedule in self._starting if not schedule.live.is_set()]
        self._ending = [schedule for schedule in self._ending if not schedule.over.is_set()]
        if self._probe_programs:
            self.context.arming.request(self._probe_programs.forget_released)
        while self._search and self._search.failures:
            binary, reason = self._search.failures.pop()
            after = f" could not be searched for functions to probe: {reason}."
            self.context.sink.notice_about(binary.name, f"probes.search.{reason}", "", after)

    def stop(self) -> None:
        if self._earning and not self._ever_began and not self.context.system_wide:
            self.context.sink.notice(f"probes.{self.name}.idle", _TOO_IDLE.format(name=self.name))
        elif not (self._ever_posted or any(s.live.is_set() for s in self._schedules())) and (
            self._missed_one or any(map(self._is_late_for, self._subjects.values()))
        ):
            self._note_lateness()
        self.stopped, self._probing = True, False
        self._undecided.clear()
        for subject in self._subjects.values():
            subject.end()
        deadline = time.monotonic() + _STOP_SECONDS
        for schedule in self._schedules():
            schedule.over.wait(max(0, deadline - time.monotonic()))

    def ended_too_soon(self) -> None:
        if not self.niche:
            self._note_lateness()

    def _note_lateness(self) -> None:
        self.context.sink.notice_about(self.name, "probes.late", "The probes for ", _TOO_LATE)

    def _is_late_for(self, subject: ProbedProcess) -> bool:
        """Whether a process that ran before us is still waiting for its search or first window."""
        if subject.cpu_at_attach is None or subject.given_up:
            return False
        if subject.schedule:
            return not subject.schedule.live.is_set()
        likely = bool(subject.chosen) or (subject.searched is None and not self.niche)
        return likely and subject in self._undecided

    def _schedules(self) -> list[Schedule]:
        return [*self._ending, *(s.schedule for s in self._subjects.values() if s.schedule)]

    @functools.cached_property
    def _full_pacing(self) -> Pacing:
        """A larger budget buys longer windows. A leak's evidence needs the longest."""
        settings, pacing = self.context.settings, self.pacing()
        if not pacing.budgeted or settings.max_overhead is None:
            return dataclasses.replace(pacing, budgeted=False)
        if settings.leak_hunt:
            return dataclasses.replace(pacing, delay_ns=_MOST_DELAY_NS)
        times = max(1.0, settings.max_overhead / DEFAULT_OVERHEAD)
        delay_ns = min(round(times * _DELAY_NS), _MOST_DELAY_NS)
        return dataclasses.replace(pacing, delay_ns=delay_ns, spares_tail=True)

    def _wake(self, *_: object) -> None:
        os.eventfd_write(self._wakeup, 1)

    def _programs(self) -> ProbePrograms:
        if self._probe_programs is None:
            arming = self.context.arming
            arming.calibration.add_done_callback(self._wake)
            programs = ProbePrograms(self._load, arming.multi.attach_type if arming.multi else 0)
            self._probe_programs = programs
            arming.watch(programs.alarms.fd, lambda: self._raise_alarms(programs))
            self.loaded(programs.bpf)
        return self._probe_programs

    @functools.cached_property
    def _load_options(self) -> dict[str, Any]:
        return self.load_options()

    def _load(self, attach_type: int, first: BpfObject | None, needed: set[str]) -> BpfObject:
        return self.context.bpf.load(
            self.object_name or self.name,
            sharing=first,
            uprobe_type=attach_type,
            leave_out=self.rare_programs - needed,
            **self._load_options,
        )

    def _raise_alarms(self, programs: ProbePrograms) -> None:
        """On the arming thread."""
        slots = {int.from_bytes(record, "little") for record in programs.alarms.read()}
        for subject in list(self._subjects.values()):
            if subject.schedule and subject.schedule.slot in slots:
                self.context.arming.resume(subject.schedule.task)

    def _decide(self, subject: ProbedProcess) -> None:
        if self.stopped or subject.given_up:
            self._undecided.discard(subject)
            return
        self._undecided.add(subject)
        subject.drop_unsafe()
        self._apply(subject)
        if (found := self.search(subject.binaries())) is None:
            return
        if subject.searched != (basis := (subject.image, list(found), self.return_probe_hazard())):
            subject.searched, subject.chosen = basis, self.choose(subject.image, found)
        if subject.chosen:
            self._programs().provide(subject.chosen)
            if subject.image.name:
                self.context.unwinder.activate(subject.image)
            if not self.context.arming.calibration.done():
                return
            if basis[2] != self.return_probe_hazard():
                self._decide(subject)
                return
        if subject.adopt_choice():
            self._undecided.discard(subject)
            self._apply(subject)
            if subject.exclusion and subject.image.name:
                self.withheld(subject.image, subject.exclusion)

    def _retire(self, subject: ProbedProcess) -> None:
        subject.end()
        if subject.schedule:
            self._ending.append(subject.schedule)
            subject.schedule = None

    def _apply(self, subject: ProbedProcess) -> None:
        if not self._probing or subject.given_up:
            return
        if not subject.probes:  # Its windows would pass for time in which it was watched.
            if subject.schedule and not subject.has_own_probes:
                self._blind_until[subject.image] = time.monotonic_ns()
            self._retire(subject)
            return
        if subject.schedule is None and self._may_begin(subject):
            pid, pacing = subject.image.pid, self._full_pacing
            cpu = functools.partial(procfs.cpu_nanoseconds, pid)
            allowance = functools.partial(self.context.budget.allowance, self.name, pid, cpu)
            parts = (self.context.arming, self._programs(), pacing, allowance)
            young = subject.image.start > self.context.sink.start and self._starts_narrow
            not_before = subject.image.start + _MINIMUM_AGE_NS if young else 0
            subject.schedule = Schedule(
                *parts, subject.image, self._post, not_before, self.context.system_wide
            )
            self._ever_began = True
            self._starting.append(subject.schedule)
        if subject.schedule:
            subject.schedule.set_probes(subject.probes)

    @property
    def _starts_narrow(self) -> bool:
        return (pacing := self._full_pacing).budgeted and not pacing.start_armed

    def _may_begin(self, subject: ProbedProcess) -> bool:
        """A process that was running before us first earns its window, and shows how it forks."""
        image, settings, refusal = subject.image, self.context.settings, None
        if self._starts_narrow and subject.cpu_at_attach is not None and not settings.leak_hunt:
            used = procfs.cpu_nanoseconds(image.pid) - subject.cpu_at_attach
            if used * (settings.max_overhead or 1) < self._full_pacing.first_window_ns:
                self._earning.add(subject)
                return False
        if has_shadow_stack(image):
            refusal = "it has a shadow stack, which some kernels' probes upset"
        elif self._starts_narrow and forks_too_often(self.context, image.pid, time.monotonic_ns()):
            refusal = _FORKS_TOO_OFTEN
        if refusal:
            subject.given_up = True
            self.gave_up(image, refusal)
        return not refusal

    def _post(self, event: ProbeEvent) -> None:
        """On the arming thread. The loop comes by often enough."""
        self._ever_posted = True
        self._probe_events.append(event)

    def _drain(self) -> None:
        while self._probe_events:
            match event := self._probe_events.popleft():
                case Window() | Gap() if event.since < self._blind_until.get(event.image, 0):
                    pass
                case Window():
                    self._coverage.add(event)
                    self.window_closed(event)
                case Gap():
                    self._coverage.add_gap(event)
                    self.missed(event)
                case (schedule, PauseReason() as why):
                    self.paused(schedule.image, why)
                case (schedule, Exception() as error):
                    self._failed(schedule, error)

    def _failed(self, schedule: Schedule, error: Exception) -> None:
        if not isinstance(error, CannotProbe | OSError):
            raise error
        subject = self._subjects.get(schedule.image.pid)
        if subject and subject.schedule is schedule:
            subject.given_up = True
            refusal = isinstance(error, OSError) and f"the kernel refused one: {error.strerror}"
            self.gave_up(schedule.image, refusal or str(error))
