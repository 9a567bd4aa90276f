"""Optional kernel features, found by trying them: distributions backport, so versions mislead."""

import errno
import os

from ebpfprof.capture.kernel import uprobes


def has_uprobe_multi() -> bool:
    """Whether there are multi links (6.6) whose PID filter covers every thread (6.10)."""
    # The commit that mended the filter also began to reject negative PIDs.
    return _link_error(pid=0) == errno.EBADF and _link_error(pid=-1) == errno.EINVAL


def _link_error(pid: int) -> int:
    """Ask for a uprobe in a folder. That never succeeds, but EBADF means that all else was fine."""
    try:
        program = uprobes.load_empty_program(uprobes.MULTI_ATTACH_TYPE)
        try:
            nowhere = [uprobes.Breakpoint(0, 0, 0)]
            os.close(uprobes.link_multi(program, "/", nowhere, False, pid))
        finally:
            os.close(program)
    except OSError as error:
        return error.errno or 0
    return 0
