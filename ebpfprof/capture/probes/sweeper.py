"""Keeps a child that removes the breakpoints which the kernel leaves when we are killed.

The kernel cannot reach a target's pages for a thread that has SIGKILL pending. So a kill that
meets us setting or removing a breakpoint leaves it for good ("failed to unregister, leaking
uprobe"). It goes when any other uprobe at that place is closed.
"""

import contextlib
import itertools
import os
import socket
import subprocess
import sys
import weakref
from array import array
from pathlib import Path

from ebpfprof.capture.probes.backends import Group, ProbedFile


class Sweeper:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        script = str(Path(__file__).with_name("sweeper_child.py"))
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-BIS", script, *map(os.path.abspath, sys.path)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
        self._numbers = itertools.count()
        self._told = weakref.WeakKeyDictionary[ProbedFile, tuple[int, set[tuple[int, int]]]]()

    def cover(self, group: Group) -> None:
        """Call it before the group is attached. What cannot be sent now is sent the next time."""
        if group.file not in self._told:
            self._told[group.file] = (number := next(self._numbers)), set()
            weakref.finalize(group.file, self._send, [number], []).atexit = False
        number, told = self._told[group.file]
        new = {(each.offset, each.semaphore) for each in group.breakpoints} - told
        if new and self._send([number, *itertools.chain(*new)], [group.file.fd]):
            told |= new

    def dismiss(self) -> None:
        """For when no thread of ours can be setting or removing a breakpoint any more."""
        self._child.kill()
        self._socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(1)

    def _send(self, words: list[int], files: list[int]) -> bool:
        try:
            return socket.send_fds(self._socket, [array("Q", words)], files) > 0
        except OSError:
            return False
