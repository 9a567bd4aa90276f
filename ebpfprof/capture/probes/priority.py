"""Real-time priority for the threads that close windows: while they wait, the target pays."""

import contextlib
import os
import threading
from collections.abc import Iterator

_OWN, _LENT = 2, 1
_real_time: set[int] = set()


def use_real_time() -> None:
    """Puts the calling thread before the targets, which may be using every CPU.

    The threads that it starts inherit that, since it waits for each to run.
    """
    _real_time.add(tid := threading.get_native_id())
    _raise(tid, os.SCHED_FIFO, _OWN)


class PriorityLoan:
    """A thread that is preempted while it holds the GIL holds up the real-time ones too."""

    def __init__(self) -> None:
        self._loans = 0
        self._before: dict[int, tuple[int, os.sched_param, int]] = {}

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """The other threads have real-time priority within it, so it must be brief."""
        if not self._loans:
            others = {thread.native_id or 0 for thread in threading.enumerate()} - _real_time - {0}
            for tid in others:
                with contextlib.suppress(OSError):
                    policy = os.sched_getscheduler(tid), os.sched_getparam(tid)
                    self._before[tid] = *policy, os.getpriority(os.PRIO_PROCESS, tid)
                    _raise(tid, os.SCHED_FIFO | os.SCHED_RESET_ON_FORK, _LENT)
        self._loans += 1
        try:
            yield
        finally:
            self._loans -= 1
            while self._before and not self._loans:
                tid, (kind, parameter, nice) = self._before.popitem()
                with contextlib.suppress(OSError):
                    if tid not in _real_time:  # It may only just have started.
                        os.sched_setscheduler(tid, kind, parameter)
                        os.setpriority(os.PRIO_PROCESS, tid, nice)


def _raise(tid: int, policy: int, priority: int) -> None:
    try:
        os.sched_setscheduler(tid, policy, os.sched_param(priority))
    except OSError:
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, tid, -20)
