"""What a timer's interrupt takes from a running thread: under 1 µs, or 20 in a virtual machine."""

import os
import time

import numpy as np

from ebpfprof.capture.kernel import perf

_PERIOD_NS = 500_000
_INTERRUPTS = 10


def interrupt_ns() -> int:
    """Watches the clock under a timer of its own. The longest gaps are the interrupts."""
    timer = perf.open_event(perf.SOFTWARE, perf.CPU_CLOCK, tid=0, cpu=-1, period=_PERIOD_NS)
    try:
        times = [time.thread_time_ns()]
        while times[-1] - times[0] < _INTERRUPTS * _PERIOD_NS or len(times) < 3 * _INTERRUPTS:
            times.append(time.thread_time_ns())
    finally:
        os.close(timer)
    gaps = np.sort(np.diff(times))
    return int(gaps[-_INTERRUPTS // 2] - gaps[len(gaps) // 2])
