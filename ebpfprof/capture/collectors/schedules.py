"""Starts and ends the schedules of one collector. A schedule arms the probes of one process."""

import functools
import re
import time
from collections import deque
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from ebpfprof.arch import ABI
from ebpfprof.capture.collectors.forks import forks_too_often
from ebpfprof.capture.context import Context
from ebpfprof.capture.probes.probe import CannotProbe, Gap, Pacing, Window
from ebpfprof.capture.probes.probed_process import ProbedProcess
from ebpfprof.capture.probes.programs import ProbePrograms
from ebpfprof.capture.probes.schedule import ProbeEvent, Schedule
from ebpfprof.capture.process import procfs
from ebpfprof.capture.process.images import Image
from ebpfprof.capture.settings import DEFAULT_OVERHEAD, Settings
from ebpfprof.common.units import MILLISECOND
from ebpfprof.recording.model import Armed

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
        self._events: deque[ProbeEvent] = deque()
        """The arming thread appends them, and the main loop takes them at its next turn."""
        self.unprobed_until: WeakKeyDictionary[Image, int] = WeakKeyDictionary()
        """Windows that began earlier had none of the image's probes, and so observed nothing."""
        self._coverage: dict[Image, tuple[int, int, int]] = {}
        """Since the last tick: the start, the end, and for how long the probes were armed."""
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
        if re.search(ABI.shadow_stack, procfs.read(image.any_thread, "status")):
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

    def take_events(self) -> Iterator[ProbeEvent]:
        while self._events:
            if isinstance(event := self._events.popleft(), Window | Gap):
                if event.since < self.unprobed_until.get(event.image, 0):
                    continue
                since, _, armed = self._coverage.get(event.image, (event.since, 0, 0))
                armed += event.end - event.start if isinstance(event, Window) else 0
                self._coverage[event.image] = since, event.end, armed
            yield event

    def tick(self) -> None:
        """Records the coverage, and forgets the schedules that have ended."""
        sink = self._context.sink
        for image, (since, end, armed) in self._coverage.items():
            if image.name:  # A command that has yet to exec is no process of the recording.
                span = sink.since_start(since), sink.since_start(end)
                armed = min(armed, span[1] - span[0])
                sink.emit(Armed(self._collector, sink.process_id(image), *span, armed))
        self._coverage.clear()
        self.running = [schedule for schedule in self.running if not schedule.over.is_set()]

    def raise_alarms(self, programs: ProbePrograms) -> None:
        """Wakes the schedules whose windows have used up their credit. On the arming thread."""
        slots = {int.from_bytes(record, "little") for record in programs.alarms.read()}
        for schedule in self.running:
            if schedule.slot in slots and not schedule.ending:
                self._context.arming.resume(schedule.task)

    def _post(self, event: ProbeEvent) -> None:
        self.ever_reported = True
        self._events.append(event)


def _within_budget(pacing: Pacing, settings: Settings) -> Pacing:
    """A larger budget buys longer windows. `leaks` needs the longest for its evidence."""
    if not pacing.budgeted or settings.max_overhead is None:
        return replace(pacing, budgeted=False)
    if settings.leak_hunt:
        return replace(pacing, delay_ns=_MAX_DELAY_NS)
    times = max(1.0, settings.max_overhead / DEFAULT_OVERHEAD)
    delay_ns = min(round(times * _DEFAULT_DELAY_NS), _MAX_DELAY_NS)
    return replace(pacing, delay_ns=delay_ns, spares_tail=True)
