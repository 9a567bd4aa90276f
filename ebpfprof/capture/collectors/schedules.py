"""Starts and ends the schedules of one collector. A schedule arms the probes of one process."""

import functools
import time
from collections import deque

from msgspec.structs import replace

from ebpfprof.capture.collectors.forks import forks_too_often
from ebpfprof.capture.context import Context
from ebpfprof.capture.probes.probe import CannotProbe, Pacing
from ebpfprof.capture.probes.probed_process import ProbedProcess, has_shadow_stack
from ebpfprof.capture.probes.programs import ProbePrograms
from ebpfprof.capture.probes.schedule import ProbeEvent, Schedule
from ebpfprof.capture.process import procfs
from ebpfprof.capture.settings import DEFAULT_OVERHEAD, Settings
from ebpfprof.common.units import MILLISECOND

_MINIMUM_AGE_NS = 500 * MILLISECOND
"""Most children of a shell exit sooner, and a single window would say little about them."""
_DEFAULT_DELAY_NS, _MAX_DELAY_NS = MILLISECOND, 5 * MILLISECOND
_FORKS_TOO_OFTEN = (
    "it forks so often that they would exceed --max-overhead, since a probe makes every later fork "
    "dearer. Raise that to probe it"
)


class ScheduleSet:
    def __init__(self, context: Context, collector: str, pacing: Pacing) -> None:
        self._context, self._collector = context, collector
        self._pacing = pacing = _within_budget(pacing, context.settings)
        self._starts_in_windows = pacing.budgeted and not pacing.start_armed
        self.running: list[Schedule] = []
        self.events: deque[ProbeEvent] = deque()
        """The arming thread appends them, and the main loop takes them at its next turn."""
        self.ever_began = self.ever_reported = False

    def can_afford(self, process: ProbedProcess) -> bool:
        """A process that was running before us must use enough CPU to pay for its first window."""
        settings = self._context.settings
        if not self._starts_in_windows or process.cpu_at_attach is None or settings.leak_hunt:
            return True
        used = procfs.cpu_nanoseconds(process.image.pid) - process.cpu_at_attach
        return used * (settings.max_overhead or 1) >= self._pacing.first_window_ns

    def begin(self, process: ProbedProcess, programs: ProbePrograms) -> Schedule:
        """Raises CannotProbe if probes would harm the process or exceed the budget."""
        context, image = self._context, process.image
        if has_shadow_stack(image):
            raise CannotProbe("it has a shadow stack, which some kernels' probes upset")
        if self._starts_in_windows and forks_too_often(context, image.pid, time.monotonic_ns()):
            raise CannotProbe(_FORKS_TOO_OFTEN)
        cpu = functools.partial(procfs.cpu_nanoseconds, image.pid)
        allowance = functools.partial(context.budget.allowance, self._collector, image.pid, cpu)
        young = self._starts_in_windows and image.start > context.sink.start
        not_before = image.start + _MINIMUM_AGE_NS if young else 0
        parts = context.arming, programs, self._pacing, allowance
        self.running.append(Schedule(*parts, image, self._post, not_before, context.system_wide))
        self.ever_began = True
        return self.running[-1]

    def forget_ended(self) -> None:
        self.running = [schedule for schedule in self.running if not schedule.over.is_set()]

    def raise_alarms(self, programs: ProbePrograms) -> None:
        """Wakes the schedules whose windows have used up their credit. On the arming thread."""
        slots = {int.from_bytes(record, "little") for record in programs.alarms.read()}
        for schedule in self.running:
            if schedule.slot in slots and not schedule.ending:
                self._context.arming.resume(schedule.task)

    def _post(self, event: ProbeEvent) -> None:
        self.ever_reported = True
        self.events.append(event)


def _within_budget(pacing: Pacing, settings: Settings) -> Pacing:
    """A larger budget buys longer windows. `leaks` needs the longest for its evidence."""
    if not pacing.budgeted or settings.max_overhead is None:
        return replace(pacing, budgeted=False)
    if settings.leak_hunt:
        return replace(pacing, delay_ns=_MAX_DELAY_NS)
    times = max(1.0, settings.max_overhead / DEFAULT_OVERHEAD)
    delay_ns = min(round(times * _DEFAULT_DELAY_NS), _MAX_DELAY_NS)
    return replace(pacing, delay_ns=delay_ns, spares_tail=True)
