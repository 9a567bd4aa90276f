"""The root process's main loop."""

import os
import select
import time
from collections.abc import Callable

from ebpfprof.capture.collectors.collector import Collector
from ebpfprof.capture.context import Context
from ebpfprof.capture.session.collector_set import CollectorSet
from ebpfprof.capture.session.health import HealthMonitor
from ebpfprof.capture.session.server_link import ServerLink
from ebpfprof.capture.session.sideband_pacer import SidebandPacer
from ebpfprof.capture.session.signals import StopSignals
from ebpfprof.capture.session.startup import PATIENCE_NS, Startup
from ebpfprof.capture.session.status import StatusLine
from ebpfprof.capture.session.targets import Targets
from ebpfprof.capture.sink import as_text
from ebpfprof.common.units import SECOND
from ebpfprof.recording.model import Progress

_POLL_NS = SECOND // 4
_BUSY_POLL_NS = SECOND // 200
_FIRST_NS = SECOND // 25
_FINISH_NS = 120 * SECOND


class Loop:
    def __init__(
        self,
        context: Context,
        collectors: list[Collector],
        server: ServerLink,
        signals: StopSignals,
        targets: Targets,
    ) -> None:
        self._context = context
        self._server, self._signals = server, signals
        self._unwinder, self._exits = context.unwinder, context.processes.exits
        self._health = HealthMonitor(context, server.pid)
        self._pacer = SidebandPacer(context, targets.in_cgroup)
        self._status = StatusLine()
        context.arming.on_suspension(self._status.hidden)
        self._turn_wanted = context.bpf.core.maps["turn_wanted"].view()
        self._running = set(targets.exit_fds)
        self._was_prepared = False
        self._has_exits, self._targets_wait = bool(targets.exit_fds), targets.can_wait
        self._epoll = select.epoll()
        self._collectors = CollectorSet(context, collectors, self._epoll)
        self._startup = Startup(context.tables, self._collectors, targets.can_wait)
        sources = *self._unwinder.fds, self._exits.fileno(), server.fileno(), signals.fd
        for fd in (*sources, *targets.exit_fds):
            self._epoll.register(fd, select.EPOLLIN)

    @property
    def over(self) -> bool:
        return bool(
            self._signals.count or self._server.renew or (self._has_exits and not self._running)
        )

    def prepare(self) -> None:
        """Waits for the targets' tables and probes, so that the first samples are like the rest."""
        self._turn(0)
        self._turn_until(self._startup.deadline, lambda: self.over or self._startup.may_sample)
        self._was_prepared = self._startup.complete

    def run(self, duration_ns: int | None, announce: Callable[[], None], resumed_ns: int) -> None:
        """Calls `announce` once every probe is live and the recording can be read."""
        start = self._context.sink.start
        end = start + resumed_ns + (duration_ns or 2**63)
        self._pacer.start()
        if self._has_exits and not self._targets_wait:
            self._health.record_sizes(time.monotonic_ns())
        if not self._was_prepared:
            self._run_until(end, lambda: self.over or self._startup.complete)
        while not (self.over or self._server.has_run):
            self._turn(_POLL_NS)
        announce()
        self._context.sink.emit(Progress(time.monotonic_ns() - start))
        self._run_until(end, lambda: self.over)

    def _run_until(self, end: int, done: Callable[[], bool]) -> None:
        start = self._context.sink.start
        while True:
            tick = start + ((time.monotonic_ns() - start) // SECOND + 1) * SECOND
            # The first samples go out at once: somebody is looking at an empty page.
            first = not self._context.events.counts and tick - start < PATIENCE_NS
            self._turn_until(
                min(tick, end, time.monotonic_ns() + _FIRST_NS if first else end), done
            )
            now = time.monotonic_ns()
            if now >= end or done():
                return
            if now < tick:
                self._poll()
                self._unwinder.flush(now)
                self._context.sink.emit(Progress(now - start))
            elif not self._server.full:
                self._tick(now)
                self._unwinder.tidy(now)
                self._context.sink.emit(Progress(now - start))
            if self._status.enabled:
                self._status.show(self._health.summary(now))

    def stop(self) -> None:
        self._collectors.stop(unsearched=self._startup.holds_back)
        self._status.clear()

    def finish(self) -> None:
        """Ends the run, and waits for the last stacks and names. Another signal cuts that short."""
        end, signals = time.monotonic_ns(), self._signals.count
        self.stop()
        self._poll()
        self._context.processes.detach()
        self._note_running_children()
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
        self._context.sink.emit(Progress(self._context.sink.since_start(end), finished=True))

    def _note_running_children(self) -> None:
        images = self._context.images
        if self._has_exits:
            running = [pid for pid, kept in images.deferred.backlogs.items() if kept.end is None]
            images.wake(running, time.monotonic_ns())
        alive = [image for image in images if image.end is None]
        if self._has_exits and not self._running and alive:
            named = ", ".join(f"{as_text(image.name)} {image.pid}" for image in alive[:5])
            self._context.sink.notice(
                "survivors",
                f"The run ended with its target, but left children running: {named}. "
                f"`ebpfprof attach {alive[0].pid}` profiles one that runs as a daemon.",
            )

    def _turn_until(self, deadline: int, done: Callable[[], bool]) -> None:
        while not done() and (left := deadline - time.monotonic_ns()) > 0:
            needs_fast_poll = self._context.worker.busy or self._collectors.needs_fast_poll
            self._turn(min(left, _POLL_NS) if needs_fast_poll else left)

    def _turn(self, timeout_ns: int) -> None:
        self._server.send()
        if due := self._pacer.next_poll(now := time.monotonic_ns()):
            timeout_ns = min(timeout_ns, max(0, due - now))
        if self._context.processes.sideband.early or self._turn_wanted[0]:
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
        self._turn_wanted[0] = False
        self._collectors.poll(now)
        self._pacer.request_wakeup(now)
        self._exits.poll()
        changed = self._unwinder.poll()
        self._pacer.pay()
        self._collectors.images_changed(changed, self._startup.after_tables(changed, now))

    def _tick(self, now: int) -> None:
        self._pacer.tick()
        self._collectors.tick(now)
        self._poll()
        self._unwinder.flush(now)
        self._exits.record(now)
        self._health.record(now)
