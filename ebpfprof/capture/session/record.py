"""Sets a run up, and takes it down again whatever happens."""

import contextlib
import gc
import os
import signal
import time
from pathlib import Path
from typing import NamedTuple

import numpy.ma  # noqa: F401  # numpy.unique needs it in all three processes, so they share it.

from ebpfprof import __version__
from ebpfprof.capture.collectors import registry
from ebpfprof.capture.context import Context
from ebpfprof.capture.kernel import perf
from ebpfprof.capture.kernel.bpf import Bpf
from ebpfprof.capture.session.collector_policy import CollectorPolicy
from ebpfprof.capture.session.loop import Loop
from ebpfprof.capture.session.server_link import ServerLink
from ebpfprof.capture.session.signals import StopSignals, stop_only_within
from ebpfprof.capture.session.system import SystemTargets
from ebpfprof.capture.session.targets import Targets
from ebpfprof.capture.settings import Settings
from ebpfprof.capture.sink import RecordSink
from ebpfprof.common.collectors import HEAP
from ebpfprof.common.stderr import say
from ebpfprof.common.units import SECOND
from ebpfprof.recording.model import Host, Run
from ebpfprof.server.process import Output
from ebpfprof.worker.client import Worker, descriptors

_HOST_PID_NAMESPACE = 0xEFFFFFFC  # PROC_PID_INIT_INO in include/linux/proc_ns.h
# With a stack for every call, a program that starts up sends megabytes of new ones a second.
_EXACT_STACKS_BYTES = 16 << 20
# And each call before the kernel has its layout sends a copy of its stack.
_EXACT_WALKS_BYTES = 32 << 20


class Outcome(NamedTuple):
    renew: bool
    """The run ended because the store asked for a new one."""
    growing: bool
    """The report of `leaks` has a verdict of `growing`."""


def record(
    targets: Targets, settings: Settings, output: Output, worker: Worker, duration_s: float | None
) -> Outcome:
    """Profiles until the time is up, a signal comes or the targets exit; then prints the report."""
    where = f"dashboard {output.listener.url}, " if output.listener else ""
    banner = f"Profiling {targets.description}: {where}recording {output.path}"

    def interrupt(number: int) -> None:
        targets.interrupt(number)
        # The first signal ends the run, the second the wait for names. By now the server is stuck.
        if signals.count > 2:
            server.abandon()

    def announce() -> None:
        say(banner)
        targets.begin()

    with contextlib.ExitStack() as cleanup:
        server = cleanup.enter_context(ServerLink(output))
        signals = StopSignals(interrupt)
        descriptors.raise_limit()
        cleanup.callback(worker.close)
        system = targets if isinstance(targets, SystemTargets) else None
        # A command, or a whole system, may start any runtime at any moment.
        bpf = load_bpf(settings, system, targets.can_wait, lean=not (system or targets.can_wait))
        cleanup.callback(bpf.close)
        sink = RecordSink(server.emit)
        context = Context(settings, bpf, sink, worker, system_wide=system is not None)
        cleanup.callback(context.close)
        stop_only_within(context.arming.suspension)
        signal.signal(signal.SIGCONT, lambda *_: context.arming.apply_deferred_stop())
        if system:
            collectors = CollectorPolicy(context, system, server.switches).collectors()
        else:
            needed = (spec for spec in registry.by_priority() if registry.is_needed(spec, settings))
            collectors = [registry.create(spec, context) for spec in needed]

        loop = Loop(context, collectors, server, signals, targets)
        cleanup.callback(loop.stop)
        targets.follow(context)
        gc.freeze()
        gc.enable()
        loop.prepare()
        context.unwinder.start(context.runtimes.settled)
        opened = server.wait_until_open()
        if system:
            context.images.continue_ids_after(opened.last_process)
        profiles, stored, host = registry.recorded_profiles(settings), settings.stored(), _host()
        # Nothing slow may come between this clock reading and the one in `begin`.
        resume = opened.at(started := time.time_ns())
        sink.begin(Run(started, targets.command, profiles, stored, host), resume)
        for collector in collectors:
            collector.start()
        duration_ns = None if duration_s is None else round(duration_s * SECOND)
        loop.run(duration_ns, announce, resume.time_ns)
        loop.finish()
        targets.end()
    return Outcome(server.renew, server.growing)


def load_bpf(
    settings: Settings,
    system: SystemTargets | None = None,
    from_exec: bool = False,
    lean: bool = False,
) -> Bpf:
    """`from_exec` if the target is watched from its first instruction."""
    rings = {"stacks": _EXACT_STACKS_BYTES}
    if from_exec:
        rings["waiting_walks"] = _EXACT_WALKS_BYTES
    return Bpf(
        rings if settings[HEAP] == "exact" else {},
        lean=lean,
        has_expected_code=from_exec,
        system_wide=system is not None,
        in_cgroup=system is not None and system.in_cgroup,
        in_pid_namespace=os.stat("/proc/self/ns/pid").st_ino != _HOST_PID_NAMESPACE,
        frame_pointer_fallback=settings.unwind == "auto",
    )


def _host() -> Host:
    uname = os.uname()
    return Host(uname.nodename, uname.release, len(perf.online_cpus()), __version__)


def default_path(name: str) -> Path:
    """A new file in the current folder."""
    plain = "".join(c if c.isascii() and (c.isalnum() or c in "._-") else "_" for c in name)
    stem = f"{plain.lstrip('.-') or 'profile'}-{time.strftime('%Y%m%d-%H%M%S')}"
    path = Path(f"{stem}.ebpfprof")
    return Path(f"{stem}-{os.getpid()}.ebpfprof") if os.path.lexists(path) else path
