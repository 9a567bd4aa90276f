"""The thread that arms and disarms the probes of all collectors, and what they share."""

import contextlib
import functools
import os
import random
import select
import signal
import sys
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from ebpfprof.capture.kernel.bpf import Bpf
from ebpfprof.capture.kernel.uprobes import has_uprobe_multi
from ebpfprof.capture.probes.backends import Backend, Group, KeptEvents, MultiLinks, PmuEvents
from ebpfprof.capture.probes.calibration import Calibration, calibrate
from ebpfprof.capture.probes.guard import SignalGuard
from ebpfprof.capture.probes.priority import PriorityLoan, use_real_time
from ebpfprof.capture.probes.probe import CannotProbe, HitCosts
from ebpfprof.capture.probes.sweeper import Sweeper
from ebpfprof.capture.probes.tracers import Tracers
from ebpfprof.common.units import MILLISECOND

Task = Generator[int, None, None]
"""Yields the monotonic time at which it wants to go on. It may be resumed earlier."""

ARMING_SHARE = 0.009
"""Of wall time, over all targets: forks anywhere on the host wait while a breakpoint is set."""
_CLOSERS = 96
"""Threads. Each close waits for a grace period, and trying probes singly can take 64."""
_TIDY_NS = 10 * 10**9
_EXIT_SECONDS = 5


class Arming:
    """Runs each `Task` on one thread, which starts when the first probe is wanted."""

    def __init__(self, bpf: Bpf) -> None:
        self._bpf = bpf
        self.spent_ns = 0
        """CPU time that went into setting and removing breakpoints."""
        self.in_use: set[tuple[Group, int]] = set()
        self._suspend_with_us: list[Callable[[], contextlib.AbstractContextManager[None]]] = []
        self.budgeted: set[Task] = set()
        """The tasks that may have breakpoints set, which only this thread keeps within a budget."""
        self.calibrated = Calibration(HitCosts(), None)
        """The result of `calibration`. Until there is one, a guess."""
        self.suspended = False
        self.priority = PriorityLoan()
        self.single_tries = threading.Lock()
        """Held by the one task that is trying its probes singly."""
        self.tracers = Tracers(self._resume_all)
        self.forks: Counter[int] = Counter()
        """By the parent's PID: the forks that `guard` has reported."""
        self.tasks: defaultdict[int, set[Task]] = defaultdict(set)
        """The running tasks, by the PID of their target."""
        self.probed: set[int] = set()
        """The PIDs in `tasks` that have had a breakpoint."""
        self._only = os.environ.get("EBPFPROF_UPROBES", "")
        self._due: dict[Task, int] = {}
        self._requests: deque[Callable[[], object]] = deque()
        self._readers: dict[int, Callable[[], object]] = {}
        self._thread: threading.Thread | None = None
        self._closers = ThreadPoolExecutor(_CLOSERS, "disarm", initializer=use_real_time)
        self._events: KeptEvents | PmuEvents | None = None
        self.sweeper: Sweeper | None = None
        self._free_at = 0
        self._closing = False
        self._epoll, self._wakeup = select.epoll(), os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.watch(self._wakeup, functools.partial(os.eventfd_read, self._wakeup))

    @functools.cached_property
    def multi(self) -> MultiLinks | None:
        return MultiLinks() if self._only in ("", "multi") and has_uprobe_multi() else None

    def backend(self, main_thread: bool, remote: bool = False) -> Backend:
        """A multi link sets no breakpoint once the process's main thread has gone."""
        if self.multi and main_thread:
            return self.multi
        # Dropping a kept event reads the file again, whose server may have hung by then.
        if remote:
            return PmuEvents()
        if self._events is None and self._only != "pmu":
            with contextlib.suppress(OSError):
                self._events = KeptEvents()
        self._events = self._events or PmuEvents()
        return self._events

    @functools.cached_property
    def guard(self) -> SignalGuard:
        return SignalGuard(self._bpf, self.tracers.suspect, self._forked)

    @functools.cached_property
    def calibration(self) -> Future[Calibration]:
        """The first use starts it, the guard and the sweeper. It ends before any task runs."""
        self.sweeper = Sweeper()
        future: Future[Calibration] = Future()
        self.request(functools.partial(self._calibrate, future))
        self.watch(self.guard.fd, self.guard.read)
        self.guard.defer_stops(True)
        return future

    def request(self, action: Callable[[], object]) -> None:
        """Runs `action` on the arming thread."""
        if self._thread is None:
            # With the default, a busy main loop would keep a window open for 5 ms more each call.
            sys.setswitchinterval(100e-6)
            self._due[self._tidy()] = 0
            self._thread = threading.Thread(target=self._serve, name="arm", daemon=True)
            self._thread.start()
        self._requests.append(action)
        os.eventfd_write(self._wakeup, 1)

    def resume(self, task: Task) -> None:
        """Starts a task, or ends its wait."""
        self.request(lambda: self._due.update({task: 0}))

    def watch(self, fd: int, readable: Callable[[], object]) -> None:
        self._readers[fd] = readable
        self._epoll.register(fd, select.EPOLLIN)

    def leave(self, pid: int, task: Task) -> None:
        """A task of `tasks` has ended."""
        self.budgeted.discard(task)
        self.tasks[pid].discard(task)
        if not self.tasks[pid]:
            del self.tasks[pid], self.forks[pid]
            self.probed.discard(pid)
            self.tracers.forget(pid)
            self.guard.ignore_forks(pid)

    def reserve(self, cost_ns: int) -> int:
        """The time at which a window may open that takes this long to arm and disarm."""
        turn = max(self._free_at, time.monotonic_ns())
        self._free_at = turn + round(cost_ns / ARMING_SHARE * random.uniform(0.5, 1.5))
        return turn

    def drop_kept_events(self, *, at_once: bool) -> None:
        """Removes the tracefs definitions that set no breakpoint now."""
        if isinstance(self._events, KeptEvents):
            in_use = {group for group, _ in self.in_use}
            self._events.drop_unused(in_use, self._closers.submit, at_once)

    def close_later(self, *fds: int) -> Future[int]:
        """Closes them on another thread, since that may wait. The result is the CPU time taken."""
        return self._closers.submit(_close, fds)

    def on_suspension(self, pause: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        """Registers something else that must be paused while the profiler is stopped."""
        self._suspend_with_us.append(pause)

    @contextlib.contextmanager
    def suspension(self) -> Iterator[None]:
        """Within it no probe with a budget is armed, so the profiler may be stopped."""
        self.suspended = True
        self._resume_all()
        deadline = time.monotonic() + _EXIT_SECONDS
        while self.budgeted and time.monotonic() < deadline:
            time.sleep(0.005)
        guard = vars(self).get("guard")
        try:
            if guard:
                guard.defer_stops(False)
            with contextlib.ExitStack() as others:
                for pause in self._suspend_with_us:
                    others.enter_context(pause())
                yield
        finally:
            if guard:
                guard.defer_stops(True)
            self.suspended = False
            self._resume_all()

    def apply_deferred_stop(self) -> None:
        """Call it at each SIGCONT. A SIGSTOP that the guard has put off now takes effect."""
        if "guard" in vars(self) and self.guard.take_deferred_stop():
            with self.suspension():
                if not self.guard.continued_by_another:
                    signal.raise_signal(signal.SIGSTOP)

    def close(self) -> None:
        """Does not wait long: whatever is left goes when we exit."""
        if self._thread is not None:
            self._closing = True
            os.eventfd_write(self._wakeup, 1)
            self._thread.join(_EXIT_SECONDS)
            self.guard.close()
            if self.sweeper and not self._thread.is_alive():
                self.sweeper.dismiss()

    def _forked(self, pid: int) -> None:
        if pid in self.tasks:
            self.forks[pid] += 1
            self._due.update(dict.fromkeys(self.tasks[pid], 0))

    def _resume_all(self) -> None:
        if self._thread is not None:
            self.request(lambda: self._due.update(dict.fromkeys(self._due, 0)))

    def _serve(self) -> None:
        while not self._closing:
            self._read(0)
            while self._requests:
                self._requests.popleft()()
            task = min(self._due, key=self._due.__getitem__)
            wait = self._due[task] - time.monotonic_ns()
            if wait <= 0:
                try:
                    self._due[task] = next(task)
                except StopIteration:
                    del self._due[task]
            elif wait < MILLISECOND:
                time.sleep(wait / 1e9)
            else:  # epoll would round up to a whole millisecond.
                self._read((wait // MILLISECOND - 0.5) / 1e3)
        for task in self._due:
            task.close()
        self._closers.shutdown()
        if isinstance(self._events, KeptEvents):
            self._events.close()

    def _read(self, seconds: float) -> None:
        for fd, _ in self._epoll.poll(seconds):
            self._readers[fd]()

    def _calibrate(self, future: Future[Calibration]) -> None:
        try:
            self.calibrated = calibrate(self.backend(main_thread=True), self.close_later)
            future.set_result(self.calibrated)
        except OSError as error:
            future.set_exception(CannotProbe(f"the kernel refused a uprobe: {error.strerror}"))
        except Exception as error:
            future.set_exception(error)
        use_real_time()

    def _tidy(self) -> Task:
        while True:
            yield time.monotonic_ns() + _TIDY_NS
            self.drop_kept_events(at_once=False)


def _close(fds: tuple[int, ...]) -> int:
    start = time.thread_time_ns()
    for fd in fds:
        os.close(fd)
    return time.thread_time_ns() - start
