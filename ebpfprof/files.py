"""Opening a file whose path, and whatever lies at that path, an untrusted process controls."""

import ctypes
import errno
import os
import stat
from collections.abc import Iterable

# From asm/unistd.h and linux/openat2.h.
_SYS_OPENAT2 = 437
_RESOLVE_NO_MAGICLINKS = 0x02
_RESOLVE_IN_ROOT = 0x10
_RENAME_RACE_ATTEMPTS = 8

_libc = ctypes.CDLL(None, use_errno=True)


def open_regular(path: str | os.PathLike[str], root_fd: int | None = None) -> int:
    """A read-only descriptor of a regular file. Anything else raises OSError and is not opened.

    With `root_fd`, the path and its symbolic links resolve as if that folder were `/`. Without
    it, links such as /proc/PID/map_files/* are followed.
    """
    try:
        name = os.fsencode(path)
    except UnicodeError:
        raise OSError(errno.EINVAL, "not a file name", path) from None
    if b"\0" in name:
        raise OSError(errno.EINVAL, "not a file name", path)
    # O_PATH runs no driver's open routine and does not wait for the other end of a FIFO.
    handle = os.open(name, os.O_PATH) if root_fd is None else locate_in_root(name, root_fd)
    try:
        if not stat.S_ISREG(os.fstat(handle).st_mode):
            raise OSError(errno.EINVAL, "not a regular file", path)
        # O_NONBLOCK: the owner could hold a lease on the file, and keep us waiting for 45 s.
        return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)
    finally:
        os.close(handle)


def locate_in_root(name: bytes, root_fd: int) -> int:
    how = (ctypes.c_uint64 * 3)(
        os.O_PATH | os.O_CLOEXEC, 0, _RESOLVE_IN_ROOT | _RESOLVE_NO_MAGICLINKS
    )
    for _ in range(_RENAME_RACE_ATTEMPTS):
        handle: int = _libc.syscall(
            _SYS_OPENAT2, root_fd, name, how, ctypes.c_size_t(ctypes.sizeof(how))
        )
        if handle >= 0:
            return handle
        if ctypes.get_errno() != errno.EAGAIN:
            break
    code = ctypes.get_errno()
    raise OSError(code, os.strerror(code), os.fsdecode(name))


def close_all_except(kept: Iterable[int]) -> None:
    """For a fork that will not exec. The standard streams stay open."""
    first = 3
    for fd in sorted(kept):
        os.closerange(first, fd)
        first = max(first, fd + 1)
    os.closerange(first, 2**31 - 1)
