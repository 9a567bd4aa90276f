"""Optional kernel features, found by trying them: distributions backport, so versions mislead."""

import errno
import os

from ebpfprof.kernel import uprobes

_SESSION_ATTACH_TYPE = 57  # From include/uapi/linux/bpf.h.


def has_uprobe_multi() -> bool:
    """Whether there are multi links (6.6) whose PID filter covers every thread (6.10)."""
    # The commit that mended the filter also began to reject negative PIDs.
    return (
        _link_error(uprobes.MULTI_ATTACH_TYPE) == errno.EBADF
        and _link_error(uprobes.MULTI_ATTACH_TYPE, pid=-1) == errno.EINVAL
    )


def has_uprobe_sessions() -> bool:
    """Whether one program can serve a call's entry and, if it asks, its return (6.13)."""
    return _link_error(_SESSION_ATTACH_TYPE) == errno.EBADF


def _link_error(attach_type: int, pid: int = 0) -> int:
    """Ask for a uprobe in a folder. That never succeeds, but EBADF means that all else was fine."""
    try:
        program = uprobes.load_empty_program(attach_type)
        try:
            nowhere = [uprobes.Breakpoint(0, 0, 0)]
            os.close(uprobes.link_multi(program, "/", nowhere, False, pid, attach_type))
        finally:
            os.close(program)
    except OSError as error:
        return error.errno or 0
    return 0
