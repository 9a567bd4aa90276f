"""Opening a file whose path, and whatever lies at that path, an untrusted process controls."""

import contextlib
import ctypes
import errno
import os
import stat
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ebpfprof.common.errors import UserError
from ebpfprof.common.libc import checked, libc

ELF_MAGIC = b"\x7fELF"

# From asm/unistd.h and linux/openat2.h.
_SYS_OPENAT2 = 437
_RESOLVE_NO_MAGICLINKS = 0x02
_RESOLVE_IN_ROOT = 0x10
_RENAME_RACE_ATTEMPTS = 8
# From linux/fcntl.h and linux/stat.h.
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_NO_AUTOMOUNT, _AT_EMPTY_PATH = -100, 0x100, 0x800, 0x1000
_AT_STATX_DONT_SYNC = 0x4000
_STATX = struct.Struct("=28xH2xQQ48xqI28xII112x")  # mode, ino, size, ctime, dev


class Identity(NamedTuple):
    """What a user cannot forge, as they can a build id or a modification time."""

    device: int
    inode: int
    size: int
    changed_ns: int

    @classmethod
    def of(cls, fd: int) -> "Identity":
        status = os.fstat(fd)
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)


class Segment(NamedTuple):
    """A part of a binary that a program header describes."""

    offset: int
    address: int
    size: int
    """Bytes in the file; the segment may be longer in memory."""
    executable: bool


class Status(NamedTuple):
    mode: int
    identity: Identity


class MappedFile(NamedTuple):
    link: str
    """In /proc/PID/map_files."""
    path: str
    device: int
    inode: int


def cached_status(file: int | str, follow: bool = True) -> Status:
    """What the kernel remembers of a file. A remote file's server is not asked."""
    folder, name = (file, b"") if isinstance(file, int) else (_AT_FDCWD, os.fsencode(file))
    flags = _AT_STATX_DONT_SYNC | _AT_NO_AUTOMOUNT | _AT_EMPTY_PATH
    flags |= 0 if follow else _AT_SYMLINK_NOFOLLOW
    found = ctypes.create_string_buffer(_STATX.size)
    # Asked for nothing in particular, FUSE tells its device even to those whom it keeps out.
    checked(libc.statx(folder, name, flags, 0, found))
    mode, inode, size, seconds, nanoseconds, major, minor = _STATX.unpack(found.raw)
    device = os.makedev(major, minor)
    return Status(mode, Identity(device, inode, size, seconds * 10**9 + nanoseconds))


def open_mapped(file: MappedFile, root: int | None) -> int | None:
    """By now the address or the path may lead to another file, so the inode is checked."""
    for fd in _candidates(file, root):
        # Devices are not compared: stat reports other ones for overlayfs and btrfs.
        if os.fstat(fd).st_ino & 0xFFFFFFFF == file.inode & 0xFFFFFFFF:
            return fd
        os.close(fd)
    return None


def _candidates(file: MappedFile, root: int | None) -> Iterator[int]:
    with contextlib.suppress(OSError):
        yield open_regular(file.link)
    if root is not None:
        with contextlib.suppress(OSError):
            yield open_regular(file.path, root)
    # The process is gone, and with it its view of the files. Ours counts if the device is right.
    with contextlib.suppress(OSError):
        if os.stat(file.path).st_dev == file.device:
            yield open_regular(file.path)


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


def read_head(path: str, limit: int) -> bytes:
    """The start of a regular file, or nothing."""
    with contextlib.suppress(OSError), open(open_regular(path), "rb") as file:
        return file.read(limit)
    return b""


def locate_in_root(name: bytes, root_fd: int) -> int:
    how = (ctypes.c_uint64 * 3)(
        os.O_PATH | os.O_CLOEXEC, 0, _RESOLVE_IN_ROOT | _RESOLVE_NO_MAGICLINKS
    )
    for _ in range(_RENAME_RACE_ATTEMPTS):
        handle: int = libc.syscall(_SYS_OPENAT2, root_fd, name, how, ctypes.c_size_t(8 * len(how)))
        if handle >= 0:
            return handle
        if ctypes.get_errno() != errno.EAGAIN:
            break
    code = ctypes.get_errno()
    raise OSError(code, os.strerror(code), os.fsdecode(name))


def check_openat2() -> str:
    """A refusal would otherwise look like a file that is not there."""
    try:
        os.close(locate_in_root(b".", _AT_FDCWD))
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.EPERM):
            raise UserError(
                f"The system call openat2 is refused ({error.strerror}), "
                "so no perf map or debug file can be opened.",
                "In a systemd unit, remove RestrictSUIDSGID=yes, which DynamicUser=yes implies; "
                "otherwise allow openat2 in the seccomp policy.",
            ) from None
    return "allowed"


def close_all_except(kept: Iterable[int]) -> None:
    """For a fork that will not exec. The standard streams stay open."""
    first = 3
    for fd in sorted(kept):
        os.closerange(first, fd)
        first = max(first, fd + 1)
    os.closerange(first, 2**31 - 1)
