"""Attaches BPF programs to uprobes. libbpf 1.1 knows no multi links, so these are raw calls."""

import ctypes
import errno
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ebpfprof.arch import ABI
from ebpfprof.capture.kernel import perf
from ebpfprof.common.libc import checked, libc

# From include/uapi/linux/bpf.h.
MULTI_ATTACH_TYPE = 48
_LINK_CREATE = 28
_PERF_EVENT_ATTACH_TYPE = 41
_PROGRAM_LOAD = 5
_KPROBE_PROGRAM = 2
_RETURN_ZERO = struct.pack("QQ", 0xB7, 0x95)  # r0 = 0; exit
_PMU = Path("/sys/bus/event_source/devices/uprobe/type")


class Breakpoint(NamedTuple):
    offset: int
    semaphore: int
    cookie: int


def path_of(fd: int) -> str:
    """Leads to the open file even if it has been deleted, or lies in another mount namespace."""
    return f"/proc/self/fd/{fd}"


def link_multi(
    program: int, path: str, breakpoints: Sequence[Breakpoint], returning: bool, pid: int
) -> int:
    """Closing the link removes the breakpoints at once, and then waits for a grace period."""
    columns = zip(*breakpoints, strict=True)
    arrays = [(ctypes.c_uint64 * len(breakpoints))(*column) for column in columns]
    name = ctypes.create_string_buffer(path.encode())
    addresses = [ctypes.addressof(name), *(ctypes.addressof(array) for array in arrays)]
    fields = (program, MULTI_ATTACH_TYPE, *addresses, len(breakpoints), returning, pid)
    return _bpf(_LINK_CREATE, struct.pack("I4xI4x4QIIi4x", *fields))


def link_event(program: int, event: int, cookie: int) -> int:
    """The link keeps the perf event alive, whose descriptor is closed."""
    try:
        fields = (program, event, _PERF_EVENT_ATTACH_TYPE, cookie)
        return _bpf(_LINK_CREATE, struct.pack("III4xQ", *fields))
    finally:
        os.close(event)


def open_pmu_event(path: str, at: Breakpoint, returning: bool, tid: int) -> int:
    name = ctypes.create_string_buffer(path.encode())
    return perf.open_event(
        int(_PMU.read_text()),
        at.semaphore << 32 | returning,
        tid=tid,
        cpu=-1,
        flags=perf.Flag.DISABLED,
        config1=ctypes.addressof(name),
        config2=at.offset,
    )


def open_trace_event(event_id: int, tid: int) -> int:
    """While it is open, the thread's process has the breakpoints of an event in tracefs."""
    return perf.open_event(perf.TRACEPOINT, event_id, tid=tid, cpu=-1, flags=perf.Flag.DISABLED)


def load_empty_program(attach_type: int) -> int:
    code, licence = map(ctypes.create_string_buffer, (_RETURN_ZERO, b"GPL"))
    fields = (_KPROBE_PROGRAM, 2, ctypes.addressof(code), ctypes.addressof(licence), attach_type)
    return _bpf(_PROGRAM_LOAD, struct.pack("IIQQ44xI", *fields))


def has_uprobe_multi() -> bool:
    """Whether there are multi links (6.6) whose PID filter covers every thread (6.10).

    It is found by trying: distributions backport, so versions mislead.
    """
    # The commit that mended the filter also began to reject negative PIDs.
    return _link_error(pid=0) == errno.EBADF and _link_error(pid=-1) == errno.EINVAL


def _link_error(pid: int) -> int:
    """Ask for a uprobe in a folder. That never succeeds, but EBADF means that all else was fine."""
    try:
        program = load_empty_program(MULTI_ATTACH_TYPE)
        try:
            nowhere = [Breakpoint(0, 0, 0)]
            os.close(link_multi(program, "/", nowhere, False, pid))
        finally:
            os.close(program)
    except OSError as error:
        return error.errno or 0
    return 0


def _bpf(command: int, attributes: bytes) -> int:
    return checked(libc.syscall(ABI.sys_bpf, command, attributes, len(attributes)))
