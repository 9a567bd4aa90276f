"""Uprobe definitions, in a tracefs mount that is attached nowhere and ends with us."""

import errno
import itertools
import os
import re
from collections.abc import Sequence

from ebpfprof.capture.kernel.uprobes import Breakpoint
from ebpfprof.common.libc import checked, libc

# From include/uapi/linux/mount.h. System calls this recent have one number on every processor.
_FSOPEN, _FSCONFIG, _FSMOUNT = 430, 431, 432
_CLOSE_ON_EXEC = 1
_CREATE = 6
_OURS = re.compile(r"^[pr]:(ebpfprof_\w+/\w+) ", re.MULTILINE)


class Tracefs:
    def __init__(self) -> None:
        context = checked(libc.syscall(_FSOPEN, b"tracefs", _CLOSE_ON_EXEC))
        try:
            checked(libc.syscall(_FSCONFIG, context, _CREATE, None, None, 0))
            self.root = checked(libc.syscall(_FSMOUNT, context, _CLOSE_ON_EXEC, 0))
        finally:
            os.close(context)
        # A PID would not be unique among profilers in containers.
        self.group = f"ebpfprof_{os.urandom(6).hex()}"
        self._numbers = itertools.count()

    def define(self, path: str, breakpoints: Sequence[Breakpoint], returning: bool) -> str:
        """One event for all of them. It does nothing until a perf event is opened on it."""
        name = f"{self.group}/p{next(self._numbers)}"
        try:
            for offset, semaphore, _ in breakpoints:
                counter = f"({semaphore:#x})" if semaphore else ""
                self._command(f"{'r' if returning else 'p'}:{name} {path}:{offset:#x}{counter}")
        except OSError:
            self.remove(name)
            raise
        return name

    def event_id(self, name: str) -> int:
        return int(self._read(f"events/{name}/id"))

    def remove(self, name: str) -> bool:
        """False while the event is in use."""
        try:
            self._command(f"-:{name}")
        except OSError as error:
            return error.errno != errno.EBUSY
        return True

    def defined(self) -> set[str]:
        """By any ebpfprof."""
        return set(_OURS.findall(self._read("uprobe_events")))

    def sweep(self) -> None:
        """Removes what killed profilers left: those that are alive keep their events in use."""
        for name in self.defined():
            self.remove(name)

    def close(self) -> None:
        os.close(self.root)

    def _command(self, line: str) -> None:
        # With O_TRUNC this would delete everybody's probes.
        fd = os.open("uprobe_events", os.O_WRONLY | os.O_APPEND, dir_fd=self.root)
        try:
            os.write(fd, f"{line}\n".encode())
        finally:
            os.close(fd)

    def _read(self, path: str) -> str:
        with open(os.open(path, os.O_RDONLY, dir_fd=self.root), errors="replace") as file:
            return file.read()
