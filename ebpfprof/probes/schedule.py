"""When one collector's probes are armed in one process. Runs on the arming thread."""

import threading
import time
from collections.abc import Callable, Generator

from ebpfprof.probes.arming import Arming, Task
from ebpfprof.probes.attachment import Alike, Attachment, sort_alike
from ebpfprof.probes.meter import Meter
from ebpfprof.probes.probe import CannotProbe, Gap, Pacing, Probe, Stay, Window
from ebpfprof.probes.programs import ProbePrograms
from ebpfprof.probes.reports import Reports
from ebpfprof.probes.residents import Residents
from ebpfprof.probes.sizing import MOST_DELAY_NS, Sizing
from ebpfprof.process.images import Image
from ebpfprof.units import MILLISECOND, SECOND

_CLOSED, _OPEN, _LINGER = range(3)  # enum phase in bpf/uprobe.h
_SLICE_NS = 250 * MILLISECOND
_BURST_NS = 1000 * MILLISECOND
"""Probes that stay armed may spend this much time's allowance at once."""
_FIRST_BURST = 1 / 3
"""Of that, what they start with. All of it would be a tenth of a short command's time."""
_LONGEST_HOLD_NS = 2000 * MILLISECOND
_AIM = 0.9
_WIDEN_BELOW = 0.7
STALL_NS = 250 * MILLISECOND
_STALLS_TO_STOP = 4
_FORGIVEN = 0.005
"""Of a stall, each time without one: on a busy host a long run meets a few by chance."""
_BACK_OFF = 10
_STALLED = (
    "setting or removing its breakpoints stalled again and again, last for {seconds:.1f} s: some "
    "process that maps the same files holds its own memory map for long, as MAP_POPULATE does"
)
_CANNOT_CYCLE = (
    "staying armed would exceed --max-overhead, and this kernel can only remove probes quickly "
    "through tracefs, which cannot be mounted here"
)


class Schedule:
    """The main thread calls `became`, sets `probes`, `allowed` and `ending`, and resumes `task`."""

    def __init__(
        self,
        arming: Arming,
        programs: ProbePrograms,
        pacing: Pacing,
        image: Image,
        report: Callable[["News"], None],
    ) -> None:
        self._arming, self._programs, self._pacing, self._report = arming, programs, pacing, report
        self.image = image
        self._reports = Reports(image, report)
        self.not_before = 0
        self.slice_ns = _SLICE_NS
        """How often probes that stay armed are reported. All schedules wake together for it."""
        self.probes: tuple[Probe, ...] = ()
        self.allowed: float | None = None
        self.ending = False
        self.windowed = False
        self.slot: int | None = None
        self.meter: Meter | None = None
        self.live, self.over = threading.Event(), threading.Event()
        self.task = self._run()
        self._attachment = Attachment(arming, programs, image.pid, lambda: arming.resume(self.task))
        self._residents = Residents(programs)
        self._in_force: tuple[Probe, ...] = ()
        self._number = self._widen_after = 0
        self._stalls = 0.0
        self._since = time.monotonic_ns()
        self._hold_off = _BURST_NS
        self._sizing = Sizing()

    def became(self, image: Image) -> None:
        self._reports.became(image)
        self.image = image

    def _run(self) -> Task:
        pid = self.image.pid
        try:
            self._arming.trial.result()
            while time.monotonic_ns() < self.not_before and not self.ending:
                yield self.not_before
            self.slot = self._programs.enrol(pid)
            self.meter = Meter(pid, self._programs.windows[self.slot])
            wide = self._pacing.start_wide or self.allowed is None
            self.meter.credit = max(_FIRST_BURST * self._burst * wide, MOST_DELAY_NS / 2)
            while not self.ending:
                if self.allowed is not None:
                    self._arming.budgeted.add(self.task)
                if self._suspended:
                    yield from self._stand_by()
                    continue
                wide = yield from self._window(self.slot, self.meter, wide)
                if not wide:
                    yield from self._rest(self.meter)
            self._report_gap()
        except ProcessLookupError:
            pass
        except Exception as error:
            self._report((self, error))
        finally:
            self._attachment.remove(self._attachment.present)
            self._arming.budgeted.discard(self.task)
            self._reports.flush()
            if self.slot is not None:
                self._programs.dismiss(pid, self.slot)
            self.live.set()
            self.over.set()

    @property
    def _suspended(self) -> bool:
        """Probes without a budget stay, since what they count must have no gap."""
        return self._arming.suspended and self.allowed is not None

    @property
    def _interrupted(self) -> bool:
        return self.ending or self._suspended

    @property
    def _share(self) -> float:
        return 1.0 if self.allowed is None else _AIM * self.allowed

    @property
    def _burst(self) -> float:
        return max(MOST_DELAY_NS, self._share * _BURST_NS)

    def _window(self, slot: int, meter: Meter, wide: bool) -> Generator[int, None, bool]:
        """Returns whether the next one is to follow at once, and to stay open."""
        wanted = yield from self._arm(wide)
        self._number = next(self._programs.numbers)
        meter.read(self._share, self._burst)
        hits, cost, basis = meter.hits, meter.cost, meter.basis
        start = self._programs.set_phase(slot, self._number, _OPEN)
        self.live.set()
        if not wide:
            planned = start + self._sizing.length(meter.credit)
            meter.set_alarm(most := self._sizing.most_cost)
            while time.monotonic_ns() < planned and not self._interrupted:
                yield planned
                meter.read(self._share, self._burst)
                if meter.cost - cost >= most:
                    break
            now = time.monotonic_ns()
            self._sizing.learn(meter.cost - cost, now - start, meter.basis - basis)
            cheap = self._sizing.costs_less_than(_WIDEN_BELOW * self._share)
            wide = cheap and now >= self._widen_after
        if wide and not self.windowed:
            self._since = start
        while wide and self._can_stay(wanted):
            if self.allowed is not None and meter.credit < 0:
                wide, self._widen_after = False, time.monotonic_ns() + self._hold_off
                self._hold_off = min(2 * self._hold_off, 60 * _BURST_NS)
                break
            meter.set_alarm(None if self.allowed is None else meter.credit)
            slice_end = start - start % self.slice_ns + self.slice_ns
            yield slice_end
            meter.read(self._share, self._burst)
            if (now := time.monotonic_ns()) >= slice_end:
                self._emit(start, now, now, meter.hits - hits, meter.cost - cost, ongoing=True)
                start, hits, cost, self.windowed = now, meter.hits, meter.cost, False
        continuous = start == self._since
        self.windowed = not wide and not (self.ending and continuous)
        end = self._programs.set_phase(slot, self._number, _LINGER)
        meter.read(self._share, self._burst)
        hits, cost = meter.hits - hits, meter.cost - cost
        if not wide:
            yield from self._disarm(slot, meter, end)
        lingered = self._programs.set_phase(slot, self._number, _CLOSED)
        self._emit(start, end, lingered, hits, cost)
        return wide

    def _arm(self, wide: bool) -> Generator[int, None, list[Alike]]:
        attachment, trial = self._attachment, self._arming.trial.result()
        if (probes := self.probes) is not self._in_force:
            self._programs.describe(probes, trial.costs)
            self._in_force = probes
        resident, cycled = self._residents.arrange(probes)
        wanted = [*resident, *cycled]
        orphaned = not attachment.anchors <= self.image.live_threads
        attachment.remove(a for a in attachment.present if orphaned or a not in wanted)
        while not attachment.settled:
            yield time.monotonic_ns() + _SLICE_NS
        self._attach(wanted, wide)
        if not self._number:  # Happens once, for a command before it starts.
            attachment.take_work_ns()
        return wanted

    def _attach(self, wanted: list[Alike], wide: bool) -> None:
        tid = self.image.any_thread
        way = self._arming.way(main_thread=tid == self.image.pid)
        if not (wide or way.cycles):
            raise CannotProbe(_CANNOT_CYCLE)
        hazard = self._arming.trial.result().return_hazard
        if hazard and any(alike[0].returning for alike in wanted):
            raise CannotProbe(hazard)
        self._attachment.prepare(wanted, way)
        start = time.monotonic_ns()
        try:
            self._attachment.add(wanted, way, tid)
        except ProcessLookupError:
            if tid == self.image.pid and len(self.image.live_threads) < 2:
                raise
            # That thread has just exited. The next attempt takes another.
            self._attachment.anchors.add(-1)
        if not wide and self._number:
            self._note_stall(time.monotonic_ns() - start)

    def _can_stay(self, wanted: list[Alike]) -> bool:
        """Adds new probes, unless others have to go."""
        if self._interrupted or not self._attachment.anchors <= self.image.live_threads:
            return False
        if (probes := self.probes) != self._in_force:
            if not set(probes) >= set(self._in_force):
                return False
            self._programs.describe(probes, self._arming.trial.result().costs)
            known = set(self._in_force)
            wanted += sort_alike(probe for probe in probes if probe not in known)
            self._in_force = probes
            self._attach(wanted, wide=True)
        return True

    def _disarm(self, slot: int, meter: Meter, end: int) -> Task:
        attachment, window = self._attachment, self._programs.windows[slot]
        linger_ns = self._pacing.linger_ns
        cycled = [alike for alike in attachment.present if not self._residents.holds(alike)]
        attachment.remove(alike for alike in cycled if alike[0].stay is Stay.WINDOW)
        while time.monotonic_ns() < end + linger_ns:
            yield end + linger_ns
        while window["holds"] > 0 and not self._interrupted:
            if (held := time.monotonic_ns() - end) >= _LONGEST_HOLD_NS:
                break
            # The target may sleep for long. Its next hit wakes us.
            meter.set_alarm(0)
            yield end + held + min(max(held // 2, MILLISECOND // 4), _SLICE_NS)
        attachment.remove(cycled)

    def _settle(self) -> Task:
        while not self._attachment.settled and not self.ending:
            yield time.monotonic_ns() + _SLICE_NS

    def _stand_by(self) -> Task:
        self._attachment.remove(self._attachment.present)
        yield from self._settle()
        self._arming.budgeted.discard(self.task)
        while self._suspended and not self.ending:
            yield time.monotonic_ns() + _SLICE_NS
        # No window can stand for that time, in which the target may have been stopped as well.
        self._since, self.windowed = time.monotonic_ns(), True

    def _rest(self, meter: Meter) -> Task:
        """Until the budget has paid for the next window, and it is our turn."""
        if not self._arming.way(self.image.any_thread == self.image.pid).cycles:
            raise CannotProbe(_CANNOT_CYCLE)
        closed = time.monotonic_ns()
        meter.set_alarm(None)
        yield from self._settle()
        self._note_overrun(closed)
        self._residents.review(self._in_force)
        # The target's page faults wait meanwhile, and on a busy host we take its CPU.
        meter.charge(work := self._attachment.take_work_ns())
        turn = max(self._arming.reserve(work), self.not_before)
        needed = self._sizing.credit_to_open(self._share)
        meter.read(self._share, self._burst)
        cost, basis, worth_telling = meter.cost, meter.basis, SECOND
        while not self._interrupted:
            tolerated = 0.2 * self._share * (meter.basis - basis) + 0.2 * MILLISECOND
            if meter.cost - cost > tolerated and self._residents.evict_busy():
                attachment = self._attachment
                attachment.remove(a for a in attachment.present if not self._residents.holds(a))
            now = time.monotonic_ns()
            income = max(self._share * meter.pace, 1e-6)
            wait = max(turn - now, (min(needed, self._burst) - meter.credit) / income)
            if wait <= 0:
                return
            if now - closed > worth_telling:
                worth_telling *= 2
                self._report_gap()
            meter.set_alarm(MILLISECOND)
            yield now + min(round(wait) + 2 * MILLISECOND, _SLICE_NS)
            meter.read(self._share, self._burst)

    def _note_overrun(self, closed: int) -> None:
        """The last hit, by BPF's clock, shows when the breakpoints were really gone."""
        cycled = self._residents.arrange(self._in_force).cycled
        last = max((self._programs.last_hit(p) for alike in cycled for p in alike), default=0)
        self._note_stall(min(last, int(self._programs.windows["last_hit"][self.slot])) - closed)

    def _note_stall(self, nanoseconds: int) -> None:
        if nanoseconds > 4 * MOST_DELAY_NS:
            self.not_before = time.monotonic_ns() + _BACK_OFF * nanoseconds
        if nanoseconds <= STALL_NS:
            self._stalls = max(0.0, self._stalls - _FORGIVEN)
        else:
            self._stalls += 1
            if self._stalls > _STALLS_TO_STOP - 1:
                raise CannotProbe(_STALLED.format(seconds=nanoseconds / 1e9))

    def _report_gap(self) -> None:
        image = self.image
        end = image.end or time.monotonic_ns()
        if self.windowed and image.start <= self._since < end:
            self._report(Gap(image, self._since, end))

    def _emit(
        self, start: int, end: int, lingered: int, hits: int, cost: int, ongoing: bool = False
    ) -> None:
        since, self._since = self._since, end
        times = since, start, end, lingered
        self._reports.add(
            Window(self.image, self._number, *times, hits, cost, since == start, ongoing)
        )


News = Window | Gap | tuple[Schedule, Exception]
