"""The collector's main loop."""

import contextlib
import os
import select
import time
import traceback
from collections.abc import Callable, Iterator

from ebpfprof.collectors.collector import Collector, Context
from ebpfprof.collectors.probing import ProbeCollector
from ebpfprof.process.images import Image
from ebpfprof.recording.model import Progress
from ebpfprof.session.health import Health
from ebpfprof.session.server_link import ServerLink
from ebpfprof.session.signals import StopSignals
from ebpfprof.session.status import StatusLine
from ebpfprof.stacks.journal import as_text

SECOND = 10**9
_POLL_NS = SECOND // 4
_BUSY_POLL_NS = SECOND // 200
_FIRST_NS = SECOND // 25
_PREPARE_NS = 5 * SECOND
_HOLD_NS = 60 * SECOND
_FINISH_NS = 120 * SECOND


class Loop:
    def __init__(
        self,
        context: Context,
        collectors: list[Collector],
        server: ServerLink,
        signals: StopSignals,
        exit_fds: list[int],
    ) -> None:
        self._context, self._collectors = context, collectors
        self._server, self._signals = server, signals
        self._unwinder = context.unwinder
        self._health = Health(context, server.pid)
        self._status = StatusLine()
        self._running = set(exit_fds)
        self._prepare_until = 0
        self._was_prepared = False
        self._untold: dict[Image, None] | None = None
        """Images that the collectors with probes hear of only when the first tables are loaded."""
        self._has_exits = bool(exit_fds)
        self._epoll = select.epoll()
        own = [fd for collector in collectors for fd in collector.fds]
        for fd in (*self._unwinder.fds, *own, *exit_fds, server.fileno(), signals.fd):
            self._epoll.register(fd, select.EPOLLIN)

    @property
    def over(self) -> bool:
        return bool(
            self._signals.count or self._server.renew or (self._has_exits and not self._running)
        )

    def prepare(self, can_wait: bool) -> None:
        """Waits for the targets' tables and probes, so that the first samples are like the rest.

        A large table takes so long that sampling starts without it, unless the target can wait.
        """
        self._prepare_until = time.monotonic_ns() + (_HOLD_NS if can_wait else _PREPARE_NS)
        self._untold = None if can_wait else {}
        self._turn(0)
        self._turn_until(
            self._prepare_until,
            lambda: self._prepared() or (not can_wait and self._unwinder.tables.slow),
        )
        self._was_prepared = self._prepared()

    def run(self, duration_ns: int | None, announce: Callable[[], None], resumed_ns: int) -> None:
        """Calls `announce` once every probe is live."""
        start = self._context.journal.start
        end = start + resumed_ns + (duration_ns or 2**63)
        if not self._was_prepared:
            self._run_until(end, self._prepared)
        announce()
        self._context.journal.emit(Progress(time.monotonic_ns() - start))
        self._run_until(end, lambda: self.over)

    def _prepared(self) -> bool:
        waiting = (
            self._unwinder.tables.loading
            or self._untold
            or not all(collector.prepared for collector in self._collectors)
        )
        return self.over or not waiting or time.monotonic_ns() >= self._prepare_until

    def _run_until(self, end: int, done: Callable[[], bool]) -> None:
        start = self._context.journal.start
        while True:
            tick = start + ((time.monotonic_ns() - start) // SECOND + 1) * SECOND
            # The first samples go out at once: somebody is looking at an empty page.
            first = not self._unwinder.events.counts and tick - start < _PREPARE_NS
            self._turn_until(
                min(tick, end, time.monotonic_ns() + _FIRST_NS if first else end), done
            )
            now = time.monotonic_ns()
            if now >= end or done():
                return
            if now < tick:
                self._poll()
                self._unwinder.flush(now)
                self._context.journal.emit(Progress(now - start))
            elif not self._server.full:
                self._tick(now)
                self._unwinder.tidy(now)
                self._context.journal.emit(Progress(now - start))
            if self._status.enabled:
                self._status.show(self._health.summary(now))

    def stop(self) -> None:
        for collector in list(self._collectors):
            with self._isolated(collector):
                collector.stop()
        self._status.clear()

    def finish(self) -> None:
        """Ends the run, and waits for the last stacks and names. Another signal cuts that short."""
        end, signals = time.monotonic_ns(), self._signals.count
        self.stop()
        self._poll()
        self._unwinder.detach()
        self._mention_survivors()
        self._tick(end)
        self._unwinder.flush(end, last=True)
        while self._unwinder.unfinished and self._signals.count == signals:
            if (now := time.monotonic_ns()) > end + _FINISH_NS:
                break
            if now > end + SECOND:
                self._status.show("Reading names. Ctrl-C stops that and keeps the rest.")
            self._turn(_POLL_NS)
            self._unwinder.flush(end, last=True)
        self._status.clear()
        self._unwinder.give_up_waiting(end)
        self._unwinder.flush(end)
        self._health.record(end)
        self._context.journal.emit(Progress(self._context.journal.since_start(end), finished=True))

    def _mention_survivors(self) -> None:
        alive = [image for image in self._unwinder.images if image.end is None]
        if self._has_exits and not self._running and alive:
            named = ", ".join(f"{as_text(image.name)} {image.pid}" for image in alive[:5])
            self._context.journal.notice(
                "survivors",
                f"The run ended with its target, but left children running: {named}. "
                f"`ebpfprof attach {alive[0].pid}` profiles one that runs as a daemon.",
            )

    def _turn_until(self, deadline: int, done: Callable[[], bool]) -> None:
        while not done() and (left := deadline - time.monotonic_ns()) > 0:
            hurried = self._context.worker.busy or any(c.hurried for c in self._collectors)
            self._turn(min(left, _POLL_NS) if hurried else left)

    def _turn(self, timeout_ns: int) -> None:
        self._server.send()
        if self._unwinder.sideband.early:
            timeout_ns = 0
        elif self._server.behind:
            timeout_ns = min(timeout_ns, _BUSY_POLL_NS)
        for fd, _ in self._epoll.poll(timeout_ns / SECOND):
            if fd in self._running:
                self._running.remove(fd)
                self._epoll.unregister(fd)
            elif fd == self._signals.fd:
                os.read(fd, 64)
            elif fd == self._server.fileno():
                self._server.listen()
        if self._server.full:
            time.sleep(_BUSY_POLL_NS / SECOND)
        else:
            self._poll()

    def _poll(self) -> None:
        # Collectors come first: the stacks and processes of their events are then surely known.
        now = time.monotonic_ns()
        for collector in list(self._collectors):
            with self._isolated(collector):
                collector.poll(now)
        changed = self._unwinder.poll()
        for_probes = self._once_tables_are_loaded(changed, now)
        for collector in list(self._collectors):
            with self._isolated(collector):
                for image in for_probes if isinstance(collector, ProbeCollector) else changed:
                    collector.image_changed(image)

    def _once_tables_are_loaded(self, changed: list[Image], now: int) -> list[Image]:
        """The search for probe sites would keep the worker from the tables that samples need."""
        if self._untold is None:
            return changed
        self._untold.update(dict.fromkeys(changed))
        if self._unwinder.tables.loading and now < self._prepare_until - SECOND:
            return []
        untold, self._untold = list(self._untold), None
        return untold

    def _tick(self, now: int) -> None:
        for collector in list(self._collectors):
            with self._isolated(collector):
                collector.tick(now)
        self._poll()
        self._unwinder.flush(now)
        self._health.record(now)

    @contextlib.contextmanager
    def _isolated(self, collector: Collector) -> Iterator[None]:
        """A collector that fails loses its probes. The others go on."""
        try:
            yield
        except Exception as error:
            if os.environ.get("EBPFPROF_DEBUG"):
                traceback.print_exc()
            self._collectors.remove(collector)
            for fd in collector.fds:
                with contextlib.suppress(OSError, ValueError):
                    self._epoll.unregister(fd)
            with contextlib.suppress(Exception):
                collector.stop()
            self._context.budget.spent.pop(collector.name, None)
            seconds = self._context.journal.since_start(time.monotonic_ns()) / SECOND
            self._context.journal.notice(
                f"failed.{collector.name}",
                f"The {collector.name} collector failed after {seconds:.1f} s and recorded nothing "
                f"from then on: {error!r}. EBPFPROF_DEBUG=1 shows where.",
            )
