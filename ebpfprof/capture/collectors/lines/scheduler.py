"""Opens and closes windows within the budget, one at a time in each process."""

import errno
import random
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from ebpfprof.capture.budget import TokenBucket
from ebpfprof.capture.collectors.lines.evidence import Suspect
from ebpfprof.capture.collectors.lines.window import Window
from ebpfprof.capture.collectors.records import RingReader
from ebpfprof.capture.context import Context
from ebpfprof.capture.kernel.timer import Timer
from ebpfprof.capture.process import procfs
from ebpfprof.capture.process.images import Image
from ebpfprof.common.units import MILLISECOND, SECOND

_MOST_THREADS = 64
_HUNT_DELAY_NS, _DELAY_NS = 5 * MILLISECOND, MILLISECOND
"""What the hits of one window may take from the target, under `leaks` and otherwise."""
_SHORTEST_NS, _LONGEST_NS = 5 * MILLISECOND, 2 * SECOND
_PAUSE_NS = 30 * MILLISECOND
_LOOK_NS, _MOST_LOOKS = 4 * MILLISECOND, 20
"""While a window waits for the target to run."""
_OWN_SHARE = 0.01
"""Of a core, for opening windows."""
_REPORTED_NS = 300 * MILLISECOND
"""By then a thread that began in a window has been reported."""
_MOST_SPOILED = 8


@dataclass
class _Pace:
    """What a process's earlier windows have taught."""

    lasts_ns: int = 4 * _SHORTEST_NS
    """For how long a window may stay open. Each context switch costs more meanwhile."""
    spoiled: int = 0
    """The windows in a row that could not be used."""
    refused: bool = False


class Scheduler:
    def __init__(self, context: Context, name: str, watch: Callable[[int], None]) -> None:
        """`poll` is due when one of the descriptors that `watch` gets is readable."""
        self._context, self._bpf = context, context.bpf.load("watch")
        self._ring, self._timer = RingReader(self._bpf, "watch_hits", "watch_hit"), Timer()
        self._name = name
        self._bucket: TokenBucket | None = None
        self._delay_ns = _HUNT_DELAY_NS if context.settings.leak_hunt else _DELAY_NS
        self._paces: weakref.WeakKeyDictionary[Image, _Pace] = weakref.WeakKeyDictionary()
        self._open: dict[Image, tuple[Window, Suspect]] = {}
        self._closed: list[tuple[Window, Suspect]] = []
        self._due = self._looks = 0
        watch(self._ring.fd)
        watch(self._timer.fd)

    def poll(self, now: int, wanting: list[tuple[Image, Suspect]]) -> None:
        self._receive()
        for window, _ in list(self._open.values()):
            if window.is_full or now >= self._end_of(window):
                self._close(window.image)
        while self._closed and now > self._closed[0][0].closed_at + _REPORTED_NS:
            self._use(*self._closed.pop(0))
        able = [(i, own) for i, own in wanting if i not in self._open and not self._pace(i).refused]
        if able and now >= self._due:
            pause_ns = self._try_to_open(*min(able, key=lambda each: each[1].queued_at))
            self._due = now + round(pause_ns * random.uniform(0.5, 1.5))
        if not (able or self._open):
            self._bucket = None  # While it exists, the heap's probes earn less on an idle target.
        times = [self._end_of(window) for window, _ in self._open.values()]
        times += [self._due] if able else []
        self._timer.set(min(times, default=None))

    def close_all(self) -> None:
        for image in list(self._open):
            self._close(image)
        self._timer.set(None)

    @property
    def _allowance(self) -> TokenBucket:
        self._bucket = self._bucket or self._context.budget.allowance(self._name)
        return self._bucket

    def _pace(self, image: Image) -> _Pace:
        return self._paces.setdefault(image, _Pace())

    def _end_of(self, window: Window) -> int:
        lasts_ns = self._pace(window.image).lasts_ns
        return window.opened_at + min(lasts_ns, window.plan.longest_ns or lasts_ns)

    def _try_to_open(self, image: Image, suspect: Suspect) -> float:
        """Returns how long to wait before the next try."""
        self._context.unwinder.activate(image)
        self._allowance.refill()
        shortfall = (len(self._open) + 1) * self._delay_ns - self._allowance.credit
        if self._context.budget.limit is not None and shortfall > 0:
            return max(shortfall / max(self._allowance.income, shortfall / SECOND), _PAUSE_NS)
        began, tids = time.thread_time_ns(), procfs.live_threads(image.pid)
        if suspect.wants_late_start and self._looks < _MOST_LOOKS:
            self._looks += 1
            if not any(procfs.stat(tid).state == "R" for tid in tids[:_MOST_THREADS]):
                return _LOOK_NS
        self._looks = 0
        plan = suspect.take_turn(time.monotonic_ns(), self._delay_ns)
        # A debugger may want all of the debug registers.
        if procfs.status(image.any_thread).get("TracerPid") != ["0"] or not tids:
            return SECOND
        if len(tids) > _MOST_THREADS:
            self._give_up(image, f"it has more than {_MOST_THREADS} threads")
            return _PAUSE_NS
        try:
            self._open[image] = Window(self._bpf, image, tids, plan), suspect
        except OSError as error:
            if error.errno != errno.ESRCH:
                self._give_up(image, f"the kernel refused a watchpoint: {error.strerror}")
        return max((time.thread_time_ns() - began) / _OWN_SHARE, _PAUSE_NS)

    def _receive(self) -> None:
        if len(hits := self._ring.take()):
            for window, _ in self._open.values():
                window.receive(hits)

    def _close(self, image: Image) -> None:
        (window, suspect), pace = self._open[image], self._pace(image)
        if window.plan.reads_contents and not window.is_full:
            window.read_contents()
        window.close()
        self._receive()
        self._closed.append(self._open.pop(image))
        self._allowance.charge(window.cost_ns)
        if not self._context.settings.leak_hunt:
            self._allowance.slow_down_after(window.hits_ns)
        suspect.pay(window)
        lasted_ns = window.closed_at - window.opened_at
        affordable_ns = lasted_ns * self._delay_ns // max(window.switches_ns, 1)
        pace.lasts_ns = max(min(affordable_ns, 4 * pace.lasts_ns, _LONGEST_NS), _SHORTEST_NS)

    def _use(self, window: Window, suspect: Suspect) -> None:
        pace = self._pace(window.image)
        if window.plan.tail is None and not window.plan.reads_contents:
            suspect.add_stores(window.hits)
        elif window.saw_everything():
            suspect.add(window)
            pace.spoiled = 0
        else:
            pace.spoiled += 1
            if pace.spoiled == _MOST_SPOILED:
                self._give_up(window.image, "it keeps starting threads, which cannot be watched")

    def _give_up(self, image: Image, why: str) -> None:
        self._pace(image).refused = True
        what = f"The lines that allocate in the managed heap of process {image.pid} were not sought"
        self._context.sink.notice(f"lines.{why}", f"{what}: {why}.")
