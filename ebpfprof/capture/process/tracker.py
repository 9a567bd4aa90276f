"""Follows the targets through forks, execs and exits, both in the kernel and in `Images`."""

import os
import time

from ebpfprof.capture.kernel.bpf import BpfObject
from ebpfprof.capture.kernel.sideband import Sideband
from ebpfprof.capture.process import procfs
from ebpfprof.capture.process.binaries import Binaries, Binary
from ebpfprof.capture.process.deferred import DeferredProcesses
from ebpfprof.capture.process.exits import ExitRecorder
from ebpfprof.capture.process.images import Image, Images
from ebpfprof.capture.sink import RecordSink
from ebpfprof.common.units import SECOND

_HOOKS = {
    "follow_fork": "sched_process_fork",
    "follow_exec": "sched_process_exec",
    "follow_exit": "sched_process_exit",
    "follow_oom_kill": "mark_victim",
}
_MISSED_AFTER_NS = SECOND // 10
"""The fork record of a younger process may still be on its way."""


class ProcessTracker:
    def __init__(
        self, core: BpfObject, sink: RecordSink, system_wide: bool, budgeted: bool
    ) -> None:
        self._core, self._sink = core, sink
        self._system_wide = system_wide
        self._targets = core.maps["processes"]
        core.programs["learn_namespace"].run()
        self._links = [core.programs[name].attach_to_tracepoint(at) for name, at in _HOOKS.items()]
        self.sideband = Sideband(wakes_for_switches=budgeted)
        self.binaries = Binaries()
        deferred = DeferredProcesses(system_wide=system_wide, in_storms=budgeted)
        self.images = Images(self.sideband, self.binaries, deferred)
        self.exits = ExitRecorder(core, self.images, sink)
        self._attached: set[Image] = set()
        self._commands: set[int] = set()

    def follow(self, pid: int) -> None:
        """Makes a running process a target, and with it all that it starts."""
        self._targets.put(pid, {"born": time.monotonic_ns()})
        self._attached.add(self.images.adopt(pid, time.monotonic_ns()))

    def follow_from_exec(self, pid: int, expected: list[Binary], settings: str) -> None:
        """For our own child, which becomes a target when it starts its command."""
        self._targets.put(pid, {"born": 0})
        self.images.expect(pid, time.monotonic_ns(), expected, settings)
        self._commands.add(pid)

    def was_requested(self, image: Image) -> bool:
        """Whether the user named this target, as opposed to one of its ancestors."""
        return image in self._attached or image.pid in self._commands

    def recover_missed(self, now: int) -> None:
        """After lost sideband records, adopts the targets that only the kernel knows of."""
        if not self.images.take_missed():
            return
        for pid in () if self._system_wide else map(int, self._targets):
            if self.images.knows(pid) or pid in self.images.deferred.backlogs:
                continue
            if not procfs.live_threads(pid):
                self.forget(pid, now)
            elif (age := procfs.age_nanoseconds(pid)) and age > _MISSED_AFTER_NS:
                self.images.adopt(pid, now)
        self._sink.notice(
            "sideband",
            "The profiler missed reports of forks, execs and mappings, so short processes may "
            "lack stacks. Either a CPU came online, or it fell behind and needs more CPU.",
        )

    def expire(self, now: int, needed: set[Image]) -> list[Image]:
        """Forgets the images that no further sample can belong to, and returns them."""
        self.sideband.follow_new_cpus(now)
        ended = self.images.deferred.expire(now)
        # In a system-wide run only those that were sampled have an entry.
        for pid, end in () if self._system_wide else ended:
            self.forget(pid, end)
        gone = self.images.expire(now, needed)
        for image in gone:
            self._attached.discard(image)
            self._sink.forget(image)
            if not procfs.live_threads(image.pid):
                self.forget(image.pid, now)
        return gone

    def forget(self, pid: int, older_than: int) -> None:
        """Drops the kernel's entry of a process, unless a younger process has taken its PID."""
        self._core.programs["forget_process"].run(pid, older_than)

    def detach(self) -> None:
        """From now on nothing of ours runs in the targets."""
        while self._links:
            os.close(self._links.pop())
        self.sideband.unfollow()
