"""Finds a process's perf map. Anyone may have put anything in its place, since that is in /tmp."""

import contextlib
import os
import stat
import time

from ebpfprof.capture.process import procfs
from ebpfprof.capture.process.images import Image
from ebpfprof.common.files import locate_in_root, open_regular
from ebpfprof.common.remote.copies import Mirror
from ebpfprof.common.remote.mounts import leads_to_remote
from ebpfprof.common.units import MILLISECOND

_MOST_MIRRORED_BYTES = 256 << 20
"""The worker refuses a larger map."""
_CLOCK_SLACK_NS = 20 * MILLISECOND
"""Files' times and processes' starts are rounded to ticks."""


class Untrusted(Exception):
    """Why the file is not taken for the process's own."""


class PerfMapFile:
    """Holds the process's own /tmp, so that a map written at its exit can still be found."""

    def __init__(self, image: Image) -> None:
        tid = image.any_thread
        status = procfs.status(tid)
        self._name = f"perf-{status.get('NStgid', [image.pid])[-1]}.map"
        self._owners = {0, *map(int, status.get("Uid", ()))}
        self._born = _start_time(image) - _CLOCK_SLACK_NS
        self._folder: int | None = None
        self._mirror: Mirror | None = None
        with contextlib.suppress(OSError):
            root = os.open(f"/proc/{tid}/root", os.O_PATH)
            try:
                if leads_to_remote("/tmp", root):
                    path = f"/tmp/{self._name}"
                    self._mirror = Mirror(path, root, self._born, _MOST_MIRRORED_BYTES)
                else:
                    self._folder = locate_in_root(b"/tmp", root)
            finally:
                os.close(root)

    @property
    def reachable(self) -> bool:
        """False if the process was gone too soon."""
        return self._folder is not None or self._mirror is not None

    def open(self) -> int | None:
        """None if there is no map, or only one that an earlier process with this PID left."""
        if self._mirror:
            return os.dup(self._mirror.fd) if self._is_own(os.fstat(self._mirror.fd), 0) else None
        if self._folder is None:
            return None
        try:
            status = os.stat(self._name, dir_fd=self._folder, follow_symlinks=False)
            if not self._is_own(status, 1):
                return None
            fd = open_regular(self._name, self._folder)
        except OSError:
            return None
        if os.path.samestat(status, os.fstat(fd)):
            return fd
        os.close(fd)
        return None

    def _is_own(self, status: os.stat_result, links: int) -> bool:
        if status.st_mtime_ns < self._born:
            return False
        if not stat.S_ISREG(status.st_mode) or status.st_nlink != links:
            raise Untrusted("it is a link, or not a regular file")
        if status.st_uid not in self._owners or status.st_mode & stat.S_IWOTH:
            raise Untrusted("another user owns it or can write to it")
        return True

    def close(self) -> None:
        if self._mirror:
            self._mirror.close()
            self._mirror = None
        if self._folder is not None:
            os.close(self._folder)
            self._folder = None


def _start_time(image: Image) -> int:
    """By the wall clock. An image that we attached to is older than its `start`."""
    if image.read_at and (age := procfs.age_nanoseconds(image.pid)) is not None:
        return time.time_ns() - age
    return time.time_ns() - time.monotonic_ns() + image.start
