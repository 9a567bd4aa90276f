"""BPF and perf events stamp records with the host's clock, whatever our time namespace says."""

import os
from pathlib import Path

from ebpfprof.capture.kernel.release import read_setting
from ebpfprof.common.errors import UserError
from ebpfprof.common.libc import checked, libc

_CLONE_NEWTIME = 0x80
_OFFSETS = "/proc/self/timens_offsets"
_NAMESPACE = "/proc/self/ns/time_for_children"

_callers_namespace: int | None = None


def use_host_clock() -> None:
    """Moves to a time namespace without offsets. Call it before any thread or timer starts."""
    global _callers_namespace
    if all(line.split()[1:] == ["0", "0"] for line in read_setting(_OFFSETS).splitlines()):
        return
    try:
        _callers_namespace = os.open(_NAMESPACE, os.O_RDONLY)
        checked(libc.unshare(_CLONE_NEWTIME))
        Path(_OFFSETS).write_text("monotonic 0 0\nboottime 0 0\n")
        with open(_NAMESPACE, "rb") as namespace:
            checked(libc.setns(namespace.fileno(), _CLONE_NEWTIME))
    except OSError as error:
        raise UserError(
            f"ebpfprof runs in a time namespace, and cannot leave it: {error.strerror}.",
            "Start it outside that namespace, or grant it CAP_SYS_TIME.",
        ) from None


def use_callers_clock() -> None:
    """For a command that we start, between fork and exec."""
    if _callers_namespace is not None:
        checked(libc.setns(_callers_namespace, _CLONE_NEWTIME))
