"""A script: makes the calls on remote files, each request in a child that may hang for ever.

Its stdin is a socket of requests, and ends with the profiler. A request is a JSON list with
descriptors: a socket for the replies, the local copy, and one more. It runs as root, and so parses
nothing of a file but its first four bytes.
"""

import contextlib
import ctypes
import json
import mmap
import os
import select
import signal
import socket
import stat
import sys
import time

if __name__ == "__main__":  # It starts without site-packages, which is several times as fast.
    sys.path.insert(0, os.path.normpath(f"{__file__}/../../../.."))

from ebpfprof.common.files import (
    ELF_MAGIC,
    Identity,
    MappedFile,
    locate_in_root,
    open_mapped,
    open_regular,
)

MOST_MESSAGE_BYTES = 1 << 17
NOT_ELF = "it is not an ELF file"
_POLL_SECONDS = 0.1
_CHUNK = 256 << 10
_LOCK_NEW_PAGES = 2 | 4  # MCL_FUTURE | MCL_ONFAULT


def _reply(channel: socket.socket, message: object, *fds: int) -> None:
    socket.send_fds(channel, [json.dumps(message).encode()], fds)


def _has_input(channel: socket.socket, seconds: float) -> bool:
    return bool(select.select([channel], [], [], seconds)[0])


def _reserve_room(copy: int, size: int) -> bool:
    """It looks again afterwards, since copies that start together count on the same room."""

    def free() -> int:
        space = os.fstatvfs(copy)
        return space.f_bavail * space.f_frsize

    if 4 * size <= free():
        os.posix_fallocate(copy, 0, size)
        if 3 * size <= free():
            return True
        os.ftruncate(copy, 0)
    return False


def _copy(channel: socket.socket, copy: int, root: int | None, place: list[object]) -> None:
    """Replies with the identity and a handle, then with 0 now and then as a sign of life, and
    last with null or with what went wrong."""
    match place:
        case [str(path)]:
            source: int | None = open_regular(path, root)
        case _:
            source = open_mapped(MappedFile(*place), root)  # type: ignore[arg-type]
    if source is None:
        return _reply(channel, "it could not be opened")
    if os.pread(source, len(ELF_MAGIC), 0) != ELF_MAGIC:
        return _reply(channel, NOT_ELF)
    identity = Identity.of(source)
    _reply(channel, identity, os.open(f"/proc/self/fd/{source}", os.O_PATH))
    if not _reserve_room(copy, identity.size):
        return _reply(channel, "its local copy would take over a quarter of the free room")
    replied = time.monotonic()
    for offset in range(0, identity.size, _CHUNK):
        if _has_input(channel, 0):
            return None
        if time.monotonic() > replied + 1:
            replied = time.monotonic()
            _reply(channel, 0)
        os.pwrite(copy, os.pread(source, _CHUNK, offset), offset)
    changed = os.fstat(source).st_size != identity.size
    return _reply(channel, "it was overwritten while it was being read" if changed else None)


def _keep_pages(channel: socket.socket, copy: int, handle: int) -> None:
    """For each list of pages, brings them into the page cache and replies as `_copy` does."""
    ctypes.CDLL(None).mlockall(_LOCK_NEW_PAGES)
    source = open_regular(f"/proc/self/fd/{handle}")
    try:  # The kernel passes over a shared mapping when it sets and removes breakpoints.
        file = mmap.mmap(source, 0, mmap.MAP_SHARED, mmap.PROT_READ)
    except OSError:
        file = mmap.mmap(source, 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
    kept: set[int] = set()
    while True:
        # The client drops even locked pages when it doubts its cache, as FUSE does at each open.
        while not _has_input(channel, _POLL_SECONDS):
            bytes(file[at] for at in kept)
        if not (request := channel.recv(MOST_MESSAGE_BYTES)):
            return
        starts = {page * mmap.PAGESIZE for page in json.loads(request)}
        same = all(
            file[at : at + mmap.PAGESIZE] == os.pread(copy, mmap.PAGESIZE, at) for at in starts
        )
        kept |= starts
        _reply(channel, None if same else "it was overwritten during the run")


def _mirror(channel: socket.socket, copy: int, root: int, path: str, since: int, most: int) -> None:
    """Keeps the copy like a file that grows, with its owner and mode. Unless the file is
    regular and has one link, everyone may write to the copy, so that nobody trusts it."""
    folder, name = locate_in_root(os.fsencode(os.path.dirname(path)), root), os.path.basename(path)
    source, seen = None, (0, 0, 0)
    while not _has_input(channel, _POLL_SECONDS):
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(name, dir_fd=folder, follow_symlinks=False)
            version = status.st_ino, status.st_size, status.st_mtime_ns
            if version == seen or status.st_mtime_ns < since:
                continue
            plain = stat.S_ISREG(status.st_mode) and status.st_nlink == 1
            os.fchown(copy, status.st_uid, -1)
            os.fchmod(copy, 0o400 | (status.st_mode & stat.S_IWOTH if plain else stat.S_IWOTH))
            if plain and (source is None or version[0] != seen[0] or version[1] < seen[1]):
                if source is not None:
                    os.close(source)
                source = open_regular(name, folder)
                os.ftruncate(copy, 0)
                if not os.path.samestat(status, os.fstat(source)):
                    return
            while plain and source and (size := os.fstat(copy).st_size) <= most:
                if not os.pwrite(copy, os.pread(source, _CHUNK, size), size):
                    break
            seen = version


def _serve(request: bytes, fds: list[int]) -> None:
    channel, (kind, *place) = socket.socket(fileno=fds[0]), json.loads(request)
    try:
        _reply(channel, 0)  # From now on, any delay is the file system's.
        if kind == "copy":
            _copy(channel, fds[1], fds[2] if fds[2:] else None, place)
        elif kind == "mirror":
            _mirror(channel, fds[1], fds[2], *place)
        else:
            _keep_pages(channel, fds[1], fds[2])
    except OSError as error:
        _reply(channel, f"its file system says: {error.strerror}")


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=0)
    while (received := socket.recv_fds(requests, MOST_MESSAGE_BYTES, 3))[0]:
        with contextlib.suppress(OSError):  # If the fork fails, the request's socket is closed.
            if not os.fork():
                try:
                    requests.close()
                    _serve(*received[:2])
                finally:
                    os._exit(0)
        for fd in received[1]:
            os.close(fd)
    os.killpg(0, signal.SIGKILL)  # The group is its own, and holds nothing but those children.


if __name__ == "__main__":
    main()
