"""Descriptors with several holders, so that a file costs one however many jobs wait for it."""

import os
import resource
from contextlib import suppress

_WANTED_LIMIT = 1 << 17

_holders: dict[int, int] = {}
# A fork may close descriptors wholesale, and reuse their numbers.
os.register_at_fork(after_in_child=_holders.clear)


def raise_limit() -> None:
    """Each binary of the targets is held open. Root may usually go beyond the hard limit."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for limit in (hard, max(hard, _WANTED_LIMIT)):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))


def share(fd: int) -> int:
    """The caller becomes its first holder, and must `release` rather than close it."""
    _holders[fd] = 1
    return fd


def hold(fd: int) -> int:
    """A descriptor of the same file that stays open until it is released."""
    if fd not in _holders:
        return share(os.dup(fd))
    _holders[fd] += 1
    return fd


def release(fd: int) -> None:
    """Closes it, unless it has other holders."""
    if (left := _holders.pop(fd, 1) - 1) > 0:
        _holders[fd] = left
    else:
        os.close(fd)
