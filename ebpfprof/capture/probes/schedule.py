"""When one collector's probes are armed in one process. Runs on the arming thread."""

import contextlib
import random
import threading
import time
from collections.abc import Callable, Generator

from ebpfprof.capture.budget import TokenBucket
from ebpfprof.capture.probes.arming import Arming, Task
from ebpfprof.capture.probes.limits import CLOSING_NS, NEVER, ArmingLimits
from ebpfprof.capture.probes.meter import Meter, Reading
from ebpfprof.capture.probes.probe import Gap, Pacing, PauseReason, Probe, Window
from ebpfprof.capture.probes.probe_set import ProbeSet
from ebpfprof.capture.probes.programs import ProbePrograms
from ebpfprof.capture.probes.sizing import StallBackoff, WindowSizer
from ebpfprof.capture.probes.window_splitter import WindowSplitter
from ebpfprof.capture.process.images import Image
from ebpfprof.common.units import MILLISECOND, SECOND

_SLICE_NS = 250 * MILLISECOND
_SYSTEM_SLICE_NS = SECOND
"""A host may have hundreds of probed processes, most of them quiet."""
_LOAN_NS = 5 * MILLISECOND
"""The first credit of sparse probes: a runtime collects often while it loads."""
_LONGEST_HOLD_NS = 2000 * MILLISECOND
_BRIEF_NS = 5 * MILLISECOND
_QUOTA_RETRY_NS = 50 * MILLISECOND
_QUIET_NS = MILLISECOND // 10
"""A burst of hits is over after so long without one."""
_LIGHT_LOAD = 0.5
_BURST_DELAYS = 3
"""A light load gets few windows, so each may take this many times as long to see a burst whole."""
_DENSE = 0.4


class Schedule:
    """`became`, `set_probes` and `end` are for the main thread."""

    def __init__(
        self,
        arming: Arming,
        programs: ProbePrograms,
        pacing: Pacing,
        open_allowance: Callable[[], TokenBucket],
        image: Image,
        report: Callable[["ProbeEvent"], None],
        not_before: int,
        system_wide: bool,
    ) -> None:
        self._arming, self._programs, self._pacing, self._report = arming, programs, pacing, report
        self._open_allowance = open_allowance
        self._splitter = WindowSplitter(image, report)
        self.not_before = not_before
        self._slice_ns = _SYSTEM_SLICE_NS if system_wide else _SLICE_NS
        """How often probes that stay armed are reported. All schedules wake together for it."""
        self.probes: tuple[Probe, ...] = ()
        self.ending = False
        self.windowed = self._amid_burst = False
        self.slot: int | None = None
        self.live, self.over = threading.Event(), threading.Event()
        self.task = self._run()
        self._set = ProbeSet(arming, programs, image, lambda: arming.resume(self.task))
        self._attachment = self._set.attachment
        self._limits = ArmingLimits(arming, pacing, image.pid, lambda why: report((self, why)))
        self._sizer, self._stalls = WindowSizer(pacing.delay_ns), StallBackoff()
        self._number = self._widen_after = self._gap_ns = 0
        self._since = time.monotonic_ns()
        self._hold_off = SECOND
        self._loans = contextlib.ExitStack()
        """Holds the priority that is lent to the other threads, until the window has closed."""

    @property
    def image(self) -> Image:
        return self._set.image

    def became(self, image: Image) -> None:
        self._splitter.became(image)
        self._set.image = image

    def set_probes(self, probes: tuple[Probe, ...]) -> None:
        if probes != self.probes:
            self.probes = probes
            self._arming.resume(self.task)

    def end(self) -> None:
        if not self.ending:
            self.ending = True
            self._arming.resume(self.task)

    def _run(self) -> Task:
        pid, pacing, meter = self.image.pid, self._pacing, None
        try:
            self._arming.tasks[pid].add(self.task)
            self._arming.calibration.result()
            while time.monotonic_ns() < self.not_before and not self.ending:
                yield self.not_before
            self.slot = self._programs.add_process(pid)
            meter = Meter(self._open_allowance(), self._programs.windows[self.slot])
            wide = pacing.start_armed or not pacing.budgeted
            credit = _LOAN_NS if pacing.sparse else pacing.first_window_ns
            meter.allowance.reset(credit, max(meter.allowance.capacity, _LOAN_NS))
            while not self.ending:
                if pacing.budgeted:
                    self._arming.budgeted.add(self.task)
                if self._forbidden():
                    yield from self._stand_by()
                elif not self._limits.review_quota():
                    self.windowed = True
                    self.live.set()
                    yield from self._rest(meter, time.monotonic_ns() + _QUOTA_RETRY_NS)
                elif (yield from self._prepare(meter, wide)):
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
            self._set.remove_all()
            self._arming.leave(pid, self.task)
            self._splitter.flush()
            if meter:
                meter.read()
            if self.slot is not None:
                self._programs.remove_process(pid, self.slot)
            self.live.set()
            self.over.set()

    def _forbidden(self) -> bool:
        return self._limits.forbid(self.image, self.probes)

    def _interrupted(self) -> bool:
        return self.ending or self._forbidden()

    def _prepare(self, meter: Meter, wide: bool) -> Generator[int, None, bool]:
        """Returns whether a window can open now."""
        ready = yield from self._set.prepare(self.probes, self._interrupted)
        if not ready or wide or self._limits.close_by != NEVER:
            return ready
        if tried := (yield from self._set.try_singly(self._interrupted)):
            self._charge_changes(meter)
        return not tried

    def _window(self, slot: int, meter: Meter, wide: bool) -> Generator[int, None, bool]:
        """Runs one window. A `wide` one has no fixed end. Returns whether the next is wide."""
        wide = wide and self._limits.close_by == NEVER
        length = self._sizer.length(meter.allowance.credit)
        self._arm(wide, length)
        self._number = next(self._programs.numbers)
        opened = meter.read()
        start = self._programs.set_phase(slot, self._number, "OPEN")
        self.live.set()
        if not wide:
            cut_short = yield from self._stay_briefly(meter, opened, start + length)
            now = time.monotonic_ns()
            self._sizer.learn(meter.read().since(opened), now - start, cut_short=cut_short)
            wide = self._sizer.affords_staying and now >= self._widen_after
            wide = wide and self._limits.close_by == NEVER
        if wide:
            self._loans.close()
        if wide and not self.windowed:
            self._since = start
        while wide and not self._interrupted() and self._set.extend_to(self.probes):
            slice_end = start - start % self._slice_ns + self._slice_ns
            wide = yield from self._stay_armed(meter, slice_end)
            if wide and (now := time.monotonic_ns()) >= slice_end:
                before, opened = opened, meter.read()
                self._emit(start, now, now, opened.since(before), ongoing=True)
                start, self.windowed = now, False
        continuous = start == self._since
        self.windowed = not wide and not (self.ending and continuous)
        end = self._programs.set_phase(slot, self._number, "LINGER")
        used = meter.read().since(opened)
        if not wide:
            self._set.review(used.hits)
            yield from self._disarm(slot, meter, end)
            if self._pacing.spares_tail:
                paid = meter.read().since(opened)
                meter.allowance.slow_down_after(_density(used, end - start) * paid.cost_ns)
        lingered = self._programs.set_phase(slot, self._number, "CLOSED")
        self._emit(start, end, lingered, used)
        return wide

    def _stay_briefly(self, meter: Meter, opened: Reading, end: int) -> Generator[int, None, bool]:
        """Waits until `end`, or the end of a burst. True if the cost limit was reached first."""
        latest = self._limits.close_by - self._pacing.linger_ns
        most = self._sizer.most_cost
        if light := self._pacing.spares_tail and meter.allowance.load < _LIGHT_LOAD:
            most *= _BURST_DELAYS
            latest = min(latest, end + round(most))
        meter.set_alarm(most)
        while (now := time.monotonic_ns()) < latest and not self._interrupted():
            if now >= end:
                if not (light and now - meter.last_hit < _QUIET_NS):
                    break
                end = now + 2 * _QUIET_NS
            yield min(end, latest)
            if meter.read().since(opened).cost_ns >= most:
                return True
        return False

    def _stay_armed(self, meter: Meter, until: int) -> Generator[int, None, bool]:
        """Waits until then or the next alarm. Returns whether the probes may stay for longer."""
        pacing, allowance = self._pacing, meter.allowance
        before, began = meter.read(), time.monotonic_ns()
        most = min(allowance.credit, 2 * pacing.delay_ns if pacing.spares_tail else NEVER)
        meter.set_alarm(most if pacing.budgeted else None)
        yield min(until, self._attachment.evict_from_forks() or until)
        used, now = meter.read().since(before), time.monotonic_ns()
        dense = used.cost_ns >= pacing.delay_ns and _density(used, now - began) > _DENSE
        surged = dense and pacing.spares_tail and not pacing.sparse
        if pacing.budgeted and (allowance.credit < 0 or surged):
            self._sizer.learn(used, now - began, cut_short=True)
            self._widen_after = now + self._hold_off
            self._hold_off = min(2 * self._hold_off, 60 * SECOND)
            self._amid_burst = dense or (yield from self._stay_briefly(meter, before, now))
            return False
        return self._limits.review_quota() and self._limits.close_by == NEVER

    def _arm(self, wide: bool, length_ns: int) -> None:
        if not wide:
            self._set.require_cycling()
            if length_ns <= _BRIEF_NS:
                self._loans.enter_context(self._arming.priority.lent())
        took_ns = self._set.attach()
        self._arming.probed.add(self.image.pid)
        if not self._number:  # Happens once, for a command before it starts.
            self._attachment.take_work_ns()
            self._attachment.take_changes()
        elif not wide:
            self._stalls.note(took_ns)
        if self._limits.close_by != NEVER:  # Arming may have waited for a grace period.
            self._limits.review_quota()

    def _disarm(self, slot: int, meter: Meter, end: int) -> Task:
        window, linger_ns = self._programs.windows[slot], self._pacing.linger_ns
        latest = min(end + _LONGEST_HOLD_NS, self._limits.close_by)
        self._set.remove_cycled(spare_lingering=True)
        while time.monotonic_ns() < end + linger_ns:
            yield end + linger_ns
        while window["holds"] > 0 and not self._interrupted():
            if (now := time.monotonic_ns()) >= latest:
                break
            if now - end > _BRIEF_NS:
                self._loans.close()
            # The target may sleep for long. Its next hit wakes us.
            meter.set_alarm(0)
            yield min(now + min(max((now - end) // 2, MILLISECOND // 4), _SLICE_NS), latest)
        self._set.remove_cycled()

    def _await_closers(self) -> Task:
        """The threads that close links need the GIL to begin, and so the lent priority."""
        end = time.monotonic_ns() + CLOSING_NS
        while not self._attachment.settled and time.monotonic_ns() < end:
            yield end

    def _stand_by(self) -> Task:
        self._set.remove_all()
        if not self._limits.suspended:
            self._arming.drop_kept_events(at_once=True)
        while not self._attachment.settled and not self.ending:
            yield time.monotonic_ns() + _SLICE_NS
        self._arming.budgeted.discard(self.task)
        self.windowed = True
        self.live.set()
        while self._forbidden() and not self.ending:
            suspended = self._limits.suspended
            yield time.monotonic_ns() + _SLICE_NS
            if suspended:
                # No window can stand for that time, in which the target may have been stopped too.
                self._since = time.monotonic_ns()
            else:
                self._report_gap()

    def _recover(self, meter: Meter) -> Generator[int, None, int]:
        """Waits until the breakpoints are gone. Returns the earliest time for the next window."""
        self._set.require_cycling()
        closed, began = time.monotonic_ns(), meter.read()
        while not self._attachment.settled and not self._interrupted():
            self._watch_quiet_probes(meter, began)
            yield time.monotonic_ns() + _SLICE_NS
        # The last hit, by BPF's clock, shows when the breakpoints were really gone.
        self._stalls.note(min(self._set.last_cycled_hit, meter.last_hit) - closed)
        self._charge_changes(meter)
        return max(self._arming.reserve(self._attachment.take_work_ns()), self._stalls.not_before)

    def _charge_changes(self, meter: Meter) -> None:
        """Setting or removing a breakpoint interrupts the target, for about half a single step."""
        each = self._arming.calibrated.costs.stepped / 2 * meter.allowance.load
        meter.allowance.charge(self._attachment.take_changes() * each)

    def _rest(self, meter: Meter, turn: int) -> Task:
        """Waits until `turn`, and until the budget has paid for the next window."""
        allowance, began = meter.allowance, meter.read()
        needed = min(self._sizer.credit_to_open(allowance.income), allowance.capacity)
        while not self._interrupted():
            self._watch_quiet_probes(meter, began)
            now = time.monotonic_ns()
            wait = max(turn - now, (needed - allowance.credit) / max(allowance.income, 1e-6))
            if wait <= 0:
                return
            if now - self._since > 2 * max(self._gap_ns, SECOND // 2):
                self._report_gap()
            self._attachment.evict_from_forks(spacing_ns=SECOND)  # for the quiet probes
            # At random, so that windows do not keep step with a target that works to a timer.
            yield now + round(min(wait + MILLISECOND, _SLICE_NS) * random.uniform(1, 1.2))

    def _watch_quiet_probes(self, meter: Meter, began: Reading) -> None:
        """Quiet probes stay armed between windows, so BPF must wake us if they turn busy."""
        used = meter.read().since(began)
        if used.cost_ns > 0.2 * (used.earned_ns + MILLISECOND):
            self._set.remove_busy_quiet_probes(meter.last_hit)
        meter.set_alarm(self._pacing.delay_ns / 4)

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
        flags, self._amid_burst = (since == start, ongoing, self._amid_burst), False
        self._splitter.add(Window(self.image, self._number, *times, *figures, *flags))


def _density(used: Reading, length_ns: int) -> float:
    """The share of its running time that a target spent in probes.

    The CPU clock of a running process lags by up to a tick, so a short time bounds it.
    """
    running = min(used.cpu_ns, length_ns) if length_ns < 20 * MILLISECOND else used.cpu_ns
    return used.cost_ns / max(running, used.cost_ns, 1)


ProbeEvent = Window | Gap | tuple[Schedule, PauseReason | Exception]
