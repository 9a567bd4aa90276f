"""A descriptor that becomes readable at a time of our choice. Python has timerfd from 3.13."""

import ctypes
import os
import struct
import time

from ebpfprof.units import SECOND

_ABSOLUTE = 1  # TFD_TIMER_ABSTIME
_libc = ctypes.CDLL(None, use_errno=True)


class Timer:
    def __init__(self) -> None:
        self.fd: int = _libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC)
        if self.fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._due: int | None = None

    def set(self, due: int | None) -> None:
        """It is readable from `due`, on the monotonic clock, until it is set to another time."""
        if due != self._due:
            self._due = due
            setting = struct.pack("4q", 0, 0, *divmod(due or 0, SECOND))
            _libc.timerfd_settime(self.fd, _ABSOLUTE, setting, None)
