"""The three ways to put breakpoints in one process, and to take them out again.

`attach` returns descriptors that keep the breakpoints in a thread's process while they are open.
Programs must be loaded with `attach_type`. If it `cycles`, breakpoints go fast enough for windows.
"""

import functools
import os
import subprocess
import sys
import time
import weakref
from collections.abc import Callable
from pathlib import Path

import msgspec

from ebpfprof.arch import PAGE_SIZE
from ebpfprof.capture.kernel import uprobes
from ebpfprof.capture.kernel.tracefs import Tracefs
from ebpfprof.capture.kernel.uprobes import Breakpoint

_UNUSED_SECONDS = 30
_DEFINE_TRIES = 3


class ProbedFile:
    """A descriptor of its own: the number of a binary's may come to stand for another file."""

    def __init__(self, fd: int) -> None:
        self.fd = os.dup(fd)
        self.path = uprobes.path_of(self.fd)
        weakref.finalize(self, os.close, self.fd)


class Group(msgspec.Struct, eq=False):
    """Breakpoints in one file that run one program, and come and go together."""

    program: int
    file: ProbedFile
    breakpoints: tuple[Breakpoint, ...]
    returning: bool
    id: int = 0
    """The cookie of a perf event, which has one for all its breakpoints."""


def distinct_in_page(breakpoints: list[Breakpoint]) -> list[tuple[Breakpoint, ...]]:
    """Splits them so that BPF can tell those of a group apart without knowing the load address."""
    parts: list[dict[int, Breakpoint]] = []
    for each in breakpoints:
        place = each.offset % PAGE_SIZE
        if all(place in part for part in parts):
            parts.append({})
        next(part for part in parts if place not in part)[place] = each
    return [tuple(part.values()) for part in parts]


class MultiLinks:
    """`uprobe_multi` links, which can be attached only to a process's main thread."""

    attach_type = uprobes.MULTI_ATTACH_TYPE
    cycles = True

    def attach(self, group: Group, tid: int) -> list[int]:
        path = group.file.path
        return [uprobes.link_multi(group.program, path, group.breakpoints, group.returning, tid)]

    def evict_from_forks(self, group: Group, tid: int) -> int:
        """A descriptor whose closing takes the breakpoints out of each process that has no link.

        A fork inherits them. It sheds a perf event's at its first hit, but would go on paying for
        a multi link's, unseen, until any link at the same places is closed.
        """
        return uprobes.link_multi(self._nothing, group.file.path, group.breakpoints, False, tid)

    @functools.cached_property
    def _nothing(self) -> int:
        return uprobes.load_empty_program(self.attach_type)


class PmuEvents:
    """A perf event for each breakpoint, which stays for several grace periods after a close."""

    attach_type = 0
    cycles = False

    def attach(self, group: Group, tid: int) -> list[int]:
        links: list[int] = []
        try:
            for each in group.breakpoints:
                event = uprobes.open_pmu_event(group.file.path, each, group.returning, tid)
                links.append(uprobes.link_event(group.program, event, group.id))
        except OSError:
            for link in links:
                os.close(link)
            raise
        return links


class _Kept(msgspec.Struct):
    name: str
    id: int
    link: int
    used_at: float = 0.0


class KeptEvents:
    """Uprobes defined in tracefs. The program is attached once, to an event on an idle child of
    ours, which spares every other event of the same definition the slow part of closing."""

    attach_type = 0
    cycles = True

    def __init__(self) -> None:
        self._tracefs = Tracefs()
        self._tracefs.sweep()
        janitor, root = Path(__file__).with_name("janitor.py"), self._tracefs.root
        self._idle = subprocess.Popen(
            [sys.executable, "-I", "-S", janitor, str(root), self._tracefs.group],
            pass_fds=[root],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
        self._kept: dict[Group, _Kept] = {}

    def attach(self, group: Group, tid: int) -> list[int]:
        if group not in self._kept:
            self._kept[group] = self._define(group)
        self._kept[group].used_at = time.monotonic()
        return [uprobes.open_trace_event(self._kept[group].id, tid)]

    def drop_unused(self, in_use: set[Group], later: Callable[..., object], at_once: bool) -> None:
        """A definition holds its file, and with it the file system, and claims any trap there."""
        for group, kept in list(self._kept.items()):
            if group in in_use:
                kept.used_at = time.monotonic()
            elif at_once or time.monotonic() - kept.used_at > _UNUSED_SECONDS:
                later(self._drop, self._kept.pop(group))

    def close(self) -> None:
        while self._kept:
            self._drop(self._kept.popitem()[1])
        self._idle.kill()
        self._idle.communicate()
        self._tracefs.close()

    def _define(self, group: Group, tries: int = _DEFINE_TRIES) -> _Kept:
        name = self._tracefs.define(group.file.path, group.breakpoints, group.returning)
        try:
            event_id = self._tracefs.event_id(name)
            event = uprobes.open_trace_event(event_id, self._idle.pid)
            return _Kept(name, event_id, uprobes.link_event(group.program, event, group.id))
        except OSError:
            self._tracefs.remove(name)
            if tries == 1:
                raise
        # A profiler that was starting may have swept it before it was in use.
        return self._define(group, tries - 1)

    def _drop(self, kept: _Kept) -> None:
        os.close(kept.link)
        # Another thread may still be closing a target's event of this definition.
        deadline = time.monotonic() + _UNUSED_SECONDS
        while not self._tracefs.remove(kept.name) and time.monotonic() < deadline:
            time.sleep(0.02)


Backend = MultiLinks | PmuEvents | KeptEvents
