"""Optional kernel features, found by trying them: distributions backport, so versions mislead."""

import ctypes
import errno
import os
import struct

from ebpfprof.kernel.x86_64 import SYS_BPF

# From linux/bpf.h.
_BPF_PROG_LOAD = 5
_BPF_LINK_CREATE = 28
_BPF_PROG_TYPE_KPROBE = 2
_BPF_TRACE_UPROBE_MULTI = 48
_BPF_TRACE_UPROBE_SESSION = 57
_RETURN_ZERO = struct.pack("QQ", 0xB7, 0x95)  # r0 = 0; exit


def has_uprobe_multi() -> bool:
    """Whether there are multi links (6.6) whose PID filter covers every thread (6.10)."""
    # The commit that mended the filter also began to reject negative PIDs.
    return (
        _link_error(_BPF_TRACE_UPROBE_MULTI) == errno.EBADF
        and _link_error(_BPF_TRACE_UPROBE_MULTI, pid=-1) == errno.EINVAL
    )


def has_uprobe_sessions() -> bool:
    """Whether one program can serve a call's entry and, if it asks, its return (6.13)."""
    return _link_error(_BPF_TRACE_UPROBE_SESSION) == errno.EBADF


def _link_error(attach_type: int, pid: int = 0) -> int:
    """Ask for a uprobe in a folder. That never succeeds, but EBADF means that all else was fine."""
    code, licence, path, offsets = [
        ctypes.create_string_buffer(content) for content in (_RETURN_ZERO, b"GPL", b"/", bytes(8))
    ]
    at = ctypes.addressof
    try:
        load = (_BPF_PROG_TYPE_KPROBE, 2, at(code), at(licence), attach_type)
        program = _bpf(_BPF_PROG_LOAD, struct.pack("IIQQ44xI", *load))
        try:
            link = (program, attach_type, at(path), at(offsets), 1, pid)
            os.close(_bpf(_BPF_LINK_CREATE, struct.pack("I4xI4xQQ16xI4xi", *link)))
        finally:
            os.close(program)
    except OSError as error:
        return error.errno or 0
    return 0


def _bpf(command: int, attributes: bytes) -> int:
    libc = ctypes.CDLL(None, use_errno=True)
    result: int = libc.syscall(SYS_BPF, command, attributes, len(attributes))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
