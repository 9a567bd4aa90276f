"""perf events. The numbers are from include/uapi/linux/perf_event.h."""

import ctypes
import enum
import errno
import fcntl
import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ebpfprof.arch import ABI
from ebpfprof.common.libc import checked, libc

if TYPE_CHECKING:  # The sweeper's child needs no numpy.
    from ebpfprof.capture.kernel.bpf import Program

SOFTWARE = 1
TRACEPOINT = 2
BREAKPOINT = 5
CPU_CLOCK = 0
CONTEXT_SWITCHES = 3
MINOR_FAULTS, MAJOR_FAULTS = 5, 6
DUMMY = 9
EVERY_PROCESS = EVERY_CPU = -1

_ENABLE, _DISABLE = 0x2400, 0x2401
_REFRESH = 0x2402
_SET_OUTPUT = 0x2405
_SET_BPF = 0x40042408
_CLOSE_ON_EXEC = 8
_ON_WRITES, _ON_READS_AND_WRITES = 2, 3
# struct perf_event_attr: type, size, config, sample_period, sample_type, read_format, flags,
# wakeup_watermark, bp_type, config1, config2, then unused fields around clockid.
_ATTRIBUTES = struct.Struct("<2I5Q2I2Q20xi16x")


class Flag(enum.IntFlag):
    NONE = 0
    DISABLED = 1
    INHERIT = 1 << 1
    EXCLUDE_KERNEL = 1 << 5
    EXCLUDE_IDLE = 1 << 7
    MMAP = 1 << 8
    COMM = 1 << 9
    TASK = 1 << 13
    WATERMARK = 1 << 14
    SAMPLE_ID_ALL = 1 << 18
    MMAP2 = 1 << 23
    COMM_EXEC = 1 << 24
    USE_CLOCKID = 1 << 25
    INHERIT_THREAD = 1 << 35
    REMOVE_ON_EXEC = 1 << 36


def open_event(
    event_type: int,
    config: int,
    *,
    tid: int,
    cpu: int,
    flags: Flag = Flag.NONE,
    period: int = 0,
    sample_type: int = 0,
    config1: int = 0,
    config2: int = 0,
    wakeup: int = 1,
    access: int = 0,
) -> int:
    """An enabled event, on the clock that BPF programs read."""
    head = (event_type, _ATTRIBUTES.size, config, period, sample_type, 0, flags | Flag.USE_CLOCKID)
    packed = _ATTRIBUTES.pack(*head, wakeup, access, config1, config2, time.CLOCK_MONOTONIC)
    numbers = map(ctypes.c_long, (tid, cpu, -1, _CLOSE_ON_EXEC))
    return checked(
        libc.syscall(ABI.sys_perf_event_open, ctypes.create_string_buffer(packed), *numbers)
    )


def open_watchpoint(tid: int, address: int, on_reads: bool) -> int:
    """A disabled event for one thread's accesses to one byte. It takes a debug register."""
    flags = Flag.DISABLED | Flag.EXCLUDE_KERNEL | Flag.REMOVE_ON_EXEC
    access = _ON_READS_AND_WRITES if on_reads else _ON_WRITES
    where = {"tid": tid, "cpu": EVERY_CPU, "config1": address, "config2": 1}
    return open_event(BREAKPOINT, 0, flags=flags, period=1, access=access, **where)


def attach(fd: int, program: "Program") -> None:
    fcntl.ioctl(fd, _SET_BPF, program.fd)


def enable(fd: int, on: bool) -> None:
    """With the events inherited from it."""
    fcntl.ioctl(fd, _ENABLE if on else _DISABLE, 0)


def enable_for(fd: int, samples: int) -> None:
    """The kernel disables the event again after so many samples. It must not be inherited."""
    fcntl.ioctl(fd, _REFRESH, samples)


def count(fd: int) -> int:
    """With that of the events inherited from it."""
    return int.from_bytes(os.read(fd, 8), "little")


def redirect(fd: int, ring_owner: int) -> None:
    fcntl.ioctl(fd, _SET_OUTPUT, ring_owner)


@contextmanager
def unless_offline() -> Iterator[None]:
    """Skips the rest of the block if an event cannot be opened because its CPU has gone offline."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise


def start_timers(program: "Program", period: int, cpus: list[int]) -> list[int]:
    """Runs `program` on each busy CPU once a period, while the descriptors are open."""
    timers, flags = [], Flag.EXCLUDE_IDLE
    for cpu in cpus:
        with unless_offline():
            fd = open_event(
                SOFTWARE, CPU_CLOCK, tid=EVERY_PROCESS, cpu=cpu, flags=flags, period=period
            )
            attach(fd, program)
            timers.append(fd)
    return timers


def max_sample_rate() -> int:
    return int(Path("/proc/sys/kernel/perf_event_max_sample_rate").read_text())


def online_cpus() -> list[int]:
    cpus: list[int] = []
    for span in Path("/sys/devices/system/cpu/online").read_text().split(","):
        first, _, last = span.partition("-")
        cpus += range(int(first), int(last or first) + 1)
    return cpus
