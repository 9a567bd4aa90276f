"""When one collector's probes are armed in one process. Runs on the arming thread."""

import contextlib
import random
import threading
import time
from collections.abc import Callable, Generator

from ebpfprof.budget import Allowance
from ebpfprof.probes.arming import Arming, Task
from ebpfprof.probes.attachment import Alike, Attachment, sort_alike
from ebpfprof.probes.forks import Evictions
from ebpfprof.probes.meter import Meter, Reading
from ebpfprof.probes.probe import CannotProbe, Gap, Hindrance, Pacing, Probe, Stay, Window
from ebpfprof.probes.programs import ProbePrograms
from ebpfprof.probes.remote_pages import RemotePages
from ebpfprof.probes.reports import Reports
from ebpfprof.probes.residents import Residents
from ebpfprof.probes.sizing import SHORTEST_NS, Sizing
from ebpfprof.probes.stalls import Stalls
from ebpfprof.probes.ways import Way
from ebpfprof.process.images import Image
from ebpfprof.process.quota import Quota
from ebpfprof.units import MILLISECOND, SECOND

_CLOSED, _OPEN, _LINGER = range(3)  # enum phase in bpf/uprobe.h
_NEVER = 2**63
_SLICE_NS = 250 * MILLISECOND
_WIDE_LOAN_NS = 5 * MILLISECOND
"""For probes that start wide: a runtime collects often while it loads."""
_LONGEST_HOLD_NS = 2000 * MILLISECOND
_BRIEF_NS = 5 * MILLISECOND
_CLOSING_NS = MILLISECOND
_QUOTA_RETRY_NS = 50 * MILLISECOND
_QUIET_NS = MILLISECOND // 10
"""A burst of hits is over after so long without one."""
_LIGHT_LOAD = 0.5
_BURST_DELAYS = 3
"""A light load gets few windows, so each may take this many times as long to see a burst whole."""
_DENSE = 0.4
_DENSE_SURCHARGE = 2
"""So dense windows get a third of the budget: by default, under one request in 100 meets one."""
_CANNOT_CYCLE = (
    "staying armed would exceed --max-overhead, and this kernel can only remove probes quickly "
    "through tracefs, which cannot be mounted here or is not used for files on NFS or FUSE"
)


class Schedule:
    """The main thread calls `became`, sets `probes` and `ending`, and resumes `task`."""

    def __init__(
        self,
        arming: Arming,
        programs: ProbePrograms,
        pacing: Pacing,
        open_allowance: Callable[[], Allowance],
        image: Image,
        report: Callable[["News"], None],
    ) -> None:
        self._arming, self._programs, self._pacing, self._report = arming, programs, pacing, report
        self._open_allowance = open_allowance
        self.image = image
        self._reports = Reports(image, report)
        self.not_before = 0
        self.slice_ns = _SLICE_NS
        """How often probes that stay armed are reported. All schedules wake together for it."""
        self.probes: tuple[Probe, ...] = ()
        self.ending = False
        self.windowed = False
        self.slot: int | None = None
        self.live, self.over = threading.Event(), threading.Event()
        self.task = self._run()
        self._attachment = Attachment(arming, programs, image.pid, lambda: arming.resume(self.task))
        self._residents, self._stalls = Residents(programs), Stalls()
        self._evictions = Evictions(arming, self._attachment, image.pid)
        self._sizing, self._quota = Sizing(pacing.delay_ns), Quota(image.pid)
        self._remote_pages = RemotePages(lambda: arming.resume(self.task))
        self._in_force: tuple[Probe, ...] = ()
        self._number = self._widen_after = self._gap_ns = 0
        self._since = time.monotonic_ns()
        self._hold_off = SECOND
        self._close_by = _NEVER
        """After that the profiler may be out of CPU quota."""
        self._loans = contextlib.ExitStack()
        """Of priority to the other threads, until the window has closed."""
        self._told: set[Hindrance] = set()

    def became(self, image: Image) -> None:
        self._reports.became(image)
        self.image = image

    def _run(self) -> Task:
        pid, pacing, meter = self.image.pid, self._pacing, None
        try:
            self._arming.tasks[pid].add(self.task)
            self._arming.trial.result()
            while time.monotonic_ns() < self.not_before and not self.ending:
                yield self.not_before
            self.slot = self._programs.enrol(pid)
            meter = Meter(self._open_allowance(), self._programs.windows[self.slot])
            wide = pacing.start_wide or not pacing.budgeted
            meter.allowance.credit = _WIDE_LOAN_NS if wide else pacing.delay_ns / 2
            meter.allowance.capacity = max(meter.allowance.capacity, _WIDE_LOAN_NS)
            while not self.ending:
                if pacing.budgeted:
                    self._arming.budgeted.add(self.task)
                if self._standing_by:
                    yield from self._stand_by()
                elif not self._can_close_in_time():
                    self.windowed = True
                    self.live.set()
                    yield from self._rest(meter, time.monotonic_ns() + _QUOTA_RETRY_NS)
                else:
                    with contextlib.ExitStack() as self._loans:
                        wide = yield from self._window(self.slot, meter, wide)
                        yield from self._await_closers()
                    if not wide:
                        yield from self._rest(meter, (yield from self._recover(meter)))
            self._report_gap()
        except ProcessLookupError:
            pass
        except Exception as error:
            self._report((self, error))
        finally:
            self._attachment.remove(self._attachment.present)
            self._arming.leave(pid, self.task)
            self._reports.flush()
            if meter:
                meter.read()
            if self.slot is not None:
                self._programs.dismiss(pid, self.slot)
            self.live.set()
            self.over.set()

    @property
    def _suspended(self) -> bool:
        """Probes without a budget stay, since what they count must have no gap."""
        return self._arming.suspended and self._pacing.budgeted

    @property
    def _standing_by(self) -> bool:
        tracers = self._arming.tracers
        if traced := tracers.is_traced(self.image):
            self._tell_once(Hindrance.TRACED)
        return traced or self._suspended or tracers.forbid(self.probes)

    @property
    def _interrupted(self) -> bool:
        return self.ending or self._standing_by

    def _can_close_in_time(self) -> bool:
        """Sets `_close_by`. Probes that start wide are hit too seldom to need it."""
        heeded = self._pacing.budgeted and not self._pacing.start_wide
        if (headroom := self._quota.headroom_ns() if heeded else None) is None:
            self._close_by = _NEVER
            return True
        self._tell_once(Hindrance.QUOTA)
        self._close_by = time.monotonic_ns() + headroom - _CLOSING_NS
        return headroom >= _CLOSING_NS + self._pacing.linger_ns + SHORTEST_NS

    def _window(self, slot: int, meter: Meter, wide: bool) -> Generator[int, None, bool]:
        """Returns whether the next one is to follow at once, and to stay open."""
        length = self._sizing.length(meter.allowance.credit)
        wanted = yield from self._arm(wide, brief=not wide and length <= _BRIEF_NS)
        if self._close_by != _NEVER:  # Arming may have waited for a grace period.
            self._can_close_in_time()
        self._number = next(self._programs.numbers)
        opened = meter.read()
        start = self._programs.set_phase(slot, self._number, _OPEN)
        self.live.set()
        if not wide:
            cut_short = yield from self._stay_briefly(meter, opened, start + length)
            now = time.monotonic_ns()
            self._sizing.learn(meter.read().since(opened), now - start, cut_short=cut_short)
            wide = self._sizing.affords_staying and now >= self._widen_after
            wide = wide and self._close_by == _NEVER
        if wide:
            self._loans.close()
        if wide and not self.windowed:
            self._since = start
        while wide and self._can_stay(wanted):
            slice_end = start - start % self.slice_ns + self.slice_ns
            wide = yield from self._stay_armed(meter, slice_end)
            if wide and (now := time.monotonic_ns()) >= slice_end:
                before, opened = opened, meter.read()
                self._emit(start, now, now, opened.since(before), ongoing=True)
                start, self.windowed = now, False
        continuous = start == self._since
        self.windowed = not wide and not (self.ending and continuous)
        end = self._programs.set_phase(slot, self._number, _LINGER)
        used = meter.read().since(opened)
        if not wide:
            yield from self._disarm(slot, meter, end)
            if self._pacing.spares_tail:
                paid = meter.read().since(opened)
                density = _density(used, end - start)
                meter.allowance.credit -= _DENSE_SURCHARGE * density * paid.cost_ns
        lingered = self._programs.set_phase(slot, self._number, _CLOSED)
        self._emit(start, end, lingered, used)
        return wide

    def _stay_briefly(self, meter: Meter, opened: Reading, end: int) -> Generator[int, None, bool]:
        """Until `end`, or that of a burst. Returns whether the cost came first."""
        latest = self._close_by - self._pacing.linger_ns
        most = self._sizing.most_cost
        if light := self._pacing.spares_tail and meter.allowance.load < _LIGHT_LOAD:
            most *= _BURST_DELAYS
            latest = min(latest, end + round(most))
        meter.set_alarm(most)
        while (now := time.monotonic_ns()) < latest and not self._interrupted:
            if now >= end:
                if not (light and now - meter.last_hit < _QUIET_NS):
                    break
                end = now + 2 * _QUIET_NS
            yield end
            if meter.read().since(opened).cost_ns >= most:
                return True
        return False

    def _stay_armed(self, meter: Meter, until: int) -> Generator[int, None, bool]:
        """Until then or the next alarm. Returns whether the probes may stay for longer."""
        pacing, allowance = self._pacing, meter.allowance
        before, began = meter.read(), time.monotonic_ns()
        most = min(allowance.credit, 2 * pacing.delay_ns if pacing.spares_tail else _NEVER)
        meter.set_alarm(most if pacing.budgeted else None)
        yield min(until, self._evictions.catch_up() or until)
        used, now = meter.read().since(before), time.monotonic_ns()
        surged = used.cost_ns >= pacing.delay_ns and _density(used, now - began) > _DENSE
        if pacing.budgeted and (allowance.credit < 0 or (surged and pacing.spares_tail)):
            self._sizing.learn(used, now - began, cut_short=True)
            self._widen_after = now + self._hold_off
            self._hold_off = min(2 * self._hold_off, 60 * SECOND)
            if not surged:
                yield from self._stay_briefly(meter, before, now)
            return False
        return self._can_close_in_time() and self._close_by == _NEVER

    def _arm(self, wide: bool, brief: bool) -> Generator[int, None, list[Alike]]:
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
        missing = [alike for alike in wanted if alike not in attachment.present]
        while not self._remote_pages.ready(missing):
            if self._interrupted:
                return attachment.present
            yield time.monotonic_ns() + _SLICE_NS
        if brief:
            self._loans.enter_context(self._arming.priority.lent())
        self._attach(wanted, wide)
        if not self._number:  # Happens once, for a command before it starts.
            attachment.take_work_ns()
            attachment.take_changes()
        return wanted

    def _way(self, tid: int) -> Way:
        remote = any(probe.binary.copy for probe in self._in_force)
        return self._arming.way(main_thread=tid == self.image.pid, remote=remote)

    def _attach(self, wanted: list[Alike], wide: bool) -> None:
        tid = self.image.any_thread
        way = self._way(tid)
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
            self._stalls.note(time.monotonic_ns() - start)

    def _can_stay(self, wanted: list[Alike]) -> bool:
        """Adds new probes, unless others have to go."""
        if self._interrupted or not self._attachment.anchors <= self.image.live_threads:
            return False
        if (probes := self.probes) != self._in_force:
            if not set(probes) >= set(self._in_force):
                return False
            known = set(self._in_force)
            new = sort_alike(probe for probe in probes if probe not in known)
            if self._remote_pages.ready(new):
                self._programs.describe(probes, self._arming.trial.result().costs)
                wanted += new
                self._in_force = probes
                self._attach(wanted, wide=True)
        return True

    def _disarm(self, slot: int, meter: Meter, end: int) -> Task:
        attachment, window = self._attachment, self._programs.windows[slot]
        linger_ns, latest = self._pacing.linger_ns, min(end + _LONGEST_HOLD_NS, self._close_by)
        cycled = [alike for alike in attachment.present if not self._residents.holds(alike)]
        attachment.remove(alike for alike in cycled if alike[0].stay is Stay.WINDOW)
        while time.monotonic_ns() < end + linger_ns:
            yield end + linger_ns
        while window["holds"] > 0 and not self._interrupted:
            if (now := time.monotonic_ns()) >= latest:
                break
            if now - end > _BRIEF_NS:
                self._loans.close()
            # The target may sleep for long. Its next hit wakes us.
            meter.set_alarm(0)
            yield min(now + min(max((now - end) // 2, MILLISECOND // 4), _SLICE_NS), latest)
        attachment.remove(cycled)

    def _await_closers(self) -> Task:
        """They need the GIL to begin, and then none."""
        end = time.monotonic_ns() + _CLOSING_NS
        while not self._attachment.settled and time.monotonic_ns() < end:
            yield end

    def _stand_by(self) -> Task:
        self._attachment.remove(self._attachment.present)
        while not self._attachment.settled and not self.ending:
            yield time.monotonic_ns() + _SLICE_NS
        self._arming.budgeted.discard(self.task)
        self.windowed = True
        self.live.set()
        while self._standing_by and not self.ending:
            suspended = self._suspended
            yield time.monotonic_ns() + _SLICE_NS
            if suspended:
                # No window can stand for that time, in which the target may have been stopped too.
                self._since = time.monotonic_ns()
            else:
                self._report_gap()

    def _recover(self, meter: Meter) -> Generator[int, None, int]:
        """Until the window's breakpoints are gone. Returns when it is our turn again."""
        if not self._way(self.image.any_thread).cycles:
            raise CannotProbe(_CANNOT_CYCLE)
        closed = time.monotonic_ns()
        meter.set_alarm(None)
        while not self._attachment.settled and not self._interrupted:
            yield time.monotonic_ns() + _SLICE_NS
        # The last hit, by BPF's clock, shows when the breakpoints were really gone.
        cycled = self._residents.arrange(self._in_force).cycled
        last = max((self._programs.last_hit(p) for alike in cycled for p in alike), default=0)
        self._stalls.note(min(last, meter.last_hit) - closed)
        self._residents.review(self._in_force)
        # Each change interrupts the CPUs that run the target, at about half the price of a step.
        each = self._arming.trial.result().costs.stepped / 2 * meter.allowance.load
        meter.allowance.charge(self._attachment.take_changes() * each)
        return max(self._arming.reserve(self._attachment.take_work_ns()), self._stalls.not_before)

    def _rest(self, meter: Meter, turn: int) -> Task:
        """Until the budget has paid for the next window, and it is our turn."""
        allowance, began = meter.allowance, meter.read()
        needed = min(self._sizing.credit_to_open(allowance.income), allowance.capacity)
        while not self._interrupted:
            used = meter.read().since(began)
            if used.cost_ns > 0.2 * (used.earned_ns + MILLISECOND) and self._residents.evict_busy():
                attachment = self._attachment
                attachment.remove(a for a in attachment.present if not self._residents.holds(a))
            now = time.monotonic_ns()
            wait = max(turn - now, (needed - allowance.credit) / max(allowance.income, 1e-6))
            if wait <= 0:
                return
            if now - self._since > 2 * max(self._gap_ns, SECOND // 2):
                self._report_gap()
            meter.set_alarm(self._pacing.delay_ns / 4)
            # At random, so that windows do not keep step with a target that works to a timer.
            yield now + round(min(wait + MILLISECOND, _SLICE_NS) * random.uniform(1, 1.2))

    def _tell_once(self, hindrance: Hindrance) -> None:
        if hindrance not in self._told:
            self._told.add(hindrance)
            self._report((self, hindrance))

    def _report_gap(self) -> None:
        image = self.image
        end = image.end or time.monotonic_ns()
        if self.windowed and image.start <= self._since < end:
            self._gap_ns = end - self._since
            self._report(Gap(image, self._since, end))

    def _emit(
        self, start: int, end: int, lingered: int, used: Reading, ongoing: bool = False
    ) -> None:
        since, self._since, self._gap_ns = self._since, end, 0
        times, figures = (since, start, end, lingered), (used.hits, used.cost_ns)
        self._reports.add(
            Window(self.image, self._number, *times, *figures, since == start, ongoing)
        )


def _density(used: Reading, length_ns: int) -> float:
    """The share of its running time that a target spent in probes.

    The CPU clock of a running process lags by up to a tick, so a short time bounds it.
    """
    running = min(used.cpu_ns, length_ns) if length_ns < 20 * MILLISECOND else used.cpu_ns
    return used.cost_ns / max(running, used.cost_ns, 1)


News = Window | Gap | tuple[Schedule, Hindrance | Exception]
