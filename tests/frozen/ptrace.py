"""Stops and steps a thread of a child process, and reads its registers."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from typing import Any

from ebpfprof.capture.process import procfs
from tests.frozen.case import Thread

# struct user_regs_struct, in the names of bpf/arch/x86_64.h. The thread pointer comes next.
_REGISTERS = (
    *("r15", "r14", "r13", "r12", "rbp", "rbx", "r11", "r10", "r9", "r8", "rax", "rcx", "rdx"),
    *("rsi", "rdi", "syscall_number", "rip", "cs", "flags", "rsp", "ss"),
)
_ALL_REGISTERS = 27
_SINGLESTEP, _GETREGS, _DETACH, _SEIZE, _INTERRUPT = 9, 12, 17, 0x4206, 0x4207
_WAIT_ALL = 0x40000000
_START_STACK = 25  # in /proc/PID/stat, counted from the state
_libc = ctypes.CDLL(None, use_errno=True)


@contextlib.contextmanager
def traced(tid: int) -> Iterator[None]:
    """The thread stands still meanwhile, but for `step`."""
    _ptrace(_SEIZE, tid)
    _ptrace(_INTERRUPT, tid)
    os.waitpid(tid, _WAIT_ALL)
    try:
        yield
    finally:
        _ptrace(_DETACH, tid)


def step(tid: int) -> None:
    """Runs one instruction."""
    _ptrace(_SINGLESTEP, tid)
    os.waitpid(tid, _WAIT_ALL)


def thread(pid: int, tid: int) -> Thread:
    """Without its expected frames."""
    values = (ctypes.c_uint64 * _ALL_REGISTERS)()
    _ptrace(_GETREGS, tid, values)
    top = int(procfs.read(pid, "stat").rpartition(")")[2].split()[_START_STACK])
    registers = dict(zip(_REGISTERS, values, strict=False))
    return Thread(registers, values[len(_REGISTERS)], top if tid == pid else 0, [], [])


def _ptrace(request: int, tid: int, data: Any = None) -> None:
    if _libc.ptrace(request, tid, None, data):
        raise OSError(ctypes.get_errno(), "ptrace failed")
