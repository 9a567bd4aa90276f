"""Runs `system`, and starts it afresh whenever its store asks for that.

The exec frees every table of all three processes at once, so none can grow without bound. The PID,
the port, the token and the user's switches are carried over.
"""

import contextlib
import dataclasses
import os
import signal
import socket
import sys
import time

import msgspec

from ebpfprof.capture.session.record import record
from ebpfprof.capture.session.system import SystemTargets
from ebpfprof.capture.settings import Settings
from ebpfprof.server.process import Output
from ebpfprof.server.settings import Listener, WebSettings, bind
from ebpfprof.worker.client import Worker

_HANDOVER = "EBPFPROF_HANDOVER_FD"
# On a saturated host we would get one process's share, and first samples wait for us in a ring.
_NICENESS = -10
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


class _Handover(msgspec.Struct):
    listening: tuple[int, str, str | None] | None
    """The socket, the host and the token."""
    switched: dict[int, tuple[int, dict[str, bool]]]
    deadline: float | None


def run_daemon(
    system: SystemTargets,
    settings: Settings,
    output: Output,
    web: WebSettings | None,
    duration_s: float | None,
) -> None:
    handed = os.environ.pop(_HANDOVER, None)
    if os.nice(0) == 0:
        with contextlib.suppress(PermissionError):
            os.nice(_NICENESS)
    # Forked before the token is read.
    with Worker(fork=True) as worker:
        if handed is None:
            listener = bind(web) if web else None
            deadline = None if duration_s is None else time.monotonic() + duration_s
        else:
            with open(int(handed), "rb") as file:
                before = msgspec.msgpack.decode(file.read(), type=_Handover)
            listener, deadline = None, before.deadline
            system.switched.update(before.switched)
            if web and before.listening:
                fd, host, token = before.listening
                listener = Listener(socket.socket(fileno=fd), host, web, token)
                listener.socket.set_inheritable(False)
            if deadline is not None:
                duration_s = max(deadline - time.monotonic(), 0.001)
            output = dataclasses.replace(output, force=False)
        listening = None
        if listener:
            listening = os.dup(listener.socket.fileno()), listener.host, listener.token
        output = dataclasses.replace(output, listener=listener)
        renew = record(system, settings, output, worker, duration_s).renew
    # A signal from here on waits, through the exec, until the next run has its handlers.
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    if renew and not system.interrupted:
        _start_afresh(_Handover(listening, system.switched, deadline))


def _start_afresh(handover: _Handover) -> None:
    note = os.memfd_create("handover", 0)
    os.write(note, msgspec.msgpack.encode(handover))
    os.lseek(note, 0, os.SEEK_SET)
    if handover.listening:
        os.set_inheritable(handover.listening[0], True)
    os.execve(sys.executable, sys.orig_argv, {**os.environ, _HANDOVER: str(note)})
