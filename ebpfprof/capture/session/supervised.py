"""A command that ends with the run, together with all that it has started.

Its parent is a supervisor that adopts every orphan, so a daemon is found too. The supervisor waits
for a pipe of ours to close, and so does its work even if we are killed.
"""

import contextlib
import os
import select
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from typing import NoReturn

from ebpfprof.capture.process import procfs
from ebpfprof.capture.session.command import OUR_FAILURE, Command, shell_status
from ebpfprof.common.files import close_all_except
from ebpfprof.common.libc import checked, libc

_PR_SET_CHILD_SUBREAPER = 36
_GRACE_S = 3
"""Between SIGTERM and SIGKILL, and again until one that cannot die is given up."""
_POLL_S = 0.02


class SupervisedCommand(Command):
    command = "leaks"
    _status: int | None = None

    def end(self) -> None:
        if self._status is None:
            os.close(self._lifeline)
            self._status = shell_status(os.waitpid(self._supervisor, 0)[1])

    def wait(self) -> int:
        """The command's exit status if it ended by itself, and else 0."""
        self.end()
        return self._status or 0

    def _fork(self) -> int:
        (lifeline, self._lifeline), (told, tell) = os.pipe(), os.pipe()
        self._supervisor = os.fork()
        if not self._supervisor:
            checked(libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))
            if pid := os.fork():
                os.write(tell, b"%d" % pid)
                _supervise(pid, lifeline)
            os.close(self._lifeline)
            return 0
        os.close(lifeline)
        os.close(tell)
        pid = int(os.read(told, 16))
        os.close(told)
        return pid


def _supervise(command: int, lifeline: int) -> NoReturn:
    status = OUR_FAILURE
    try:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, signal.SIG_IGN)
        close_all_except([lifeline])
        os.closerange(0, 2)
        status = _reap_until_closed(command, lifeline)
        _end_children(signal.SIGTERM)
        _end_children(signal.SIGKILL)
    except Exception:
        traceback.print_exc(file=sys.stderr)
    finally:
        os._exit(status)


def _reap_until_closed(command: int, lifeline: int) -> int:
    """Returns the command's status, or 0 if it still runs."""
    woken, wake = os.pipe2(os.O_NONBLOCK)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    status, ready = None, list[int]()
    while True:
        for pid, code in _reap():
            if pid == command and status is None:
                status = shell_status(code)
        if lifeline in ready:
            return status or 0
        if woken in (ready := select.select([lifeline, woken], [], [])[0]):
            os.read(woken, 4096)


def _end_children(number: int) -> None:
    """Signals only children, whose PIDs cannot be reused. Their own become ours in turn."""
    deadline, signalled = time.monotonic() + _GRACE_S, set[int]()
    while time.monotonic() < deadline:
        signalled -= {pid for pid, _ in _reap()}
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return
        pids = set(map(int, filter(str.isdigit, os.listdir("/proc")))) - signalled
        for pid in (pid for pid in pids if procfs.stat(pid).parent == os.getpid()):
            with contextlib.suppress(PermissionError):
                os.kill(pid, number)
            signalled.add(pid)
        time.sleep(_POLL_S)


def _reap() -> Iterator[tuple[int, int]]:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended
