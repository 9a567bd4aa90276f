"""A descriptor that becomes readable at a time of our choice. Python has timerfd from 3.13."""

import os
import struct
import time

from ebpfprof.common.libc import checked, libc
from ebpfprof.common.units import SECOND

_ABSOLUTE = 1  # TFD_TIMER_ABSTIME


class Timer:
    def __init__(self) -> None:
        self.fd = checked(libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC))
        self._due: int | None = None

    def set(self, due: int | None) -> None:
        """It is readable from `due`, on the monotonic clock, until it is set to another time."""
        if due != self._due:
            self._due = due
            setting = struct.pack("4q", 0, 0, *divmod(due or 0, SECOND))
            libc.timerfd_settime(self.fd, _ABSOLUTE, setting, None)
