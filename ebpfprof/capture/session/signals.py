"""The signals that end a run cleanly, or stop it for a while."""

import os
import signal
from collections.abc import Callable
from contextlib import AbstractContextManager


class StopSignals:
    def __init__(self, forward: Callable[[int], None]) -> None:
        self.count = 0
        self._forward = forward
        self.fd, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT):
            signal.signal(number, self._handle)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            signal.signal(signal.SIGHUP, self._handle)
        # A daemon that starts itself afresh holds them back until now.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))

    def _handle(self, number: int, _frame: object) -> None:
        self.count += 1
        self._forward(number)


def stop_only_within(safe: Callable[[], AbstractContextManager[None]]) -> None:
    """Ctrl-Z then stops the process inside that context."""

    def handle(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_IGN)
        with safe():
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        signal.signal(number, handle)

    if signal.getsignal(signal.SIGTSTP) != signal.SIG_IGN:
        signal.signal(signal.SIGTSTP, handle)
