"""What a run profiles, and when that is over."""

import os
import select
from collections.abc import Sequence

from ebpfprof.capture.context import Context
from ebpfprof.capture.process import procfs


class Targets:
    command: str
    """The command of ours that profiles them."""
    description: str
    can_wait = False
    """Nothing runs until `begin`, so nothing is missed by a slow start."""
    in_cgroup = False
    exit_fds: Sequence[int] = ()
    """The run ends when all of these are readable."""

    def follow(self, context: Context) -> None:
        raise NotImplementedError

    def begin(self) -> None:
        """Every probe is live."""

    def interrupt(self, signal_number: int) -> None:
        """We got a signal that ends the run."""

    def end(self) -> None:
        """All is recorded, and the report is about to be printed."""


class RunningProcesses(Targets):
    def __init__(self, pids: Sequence[int], command: str = "attach") -> None:
        self.command = command
        self._pidfds: dict[int, int] = {}
        for pid in dict.fromkeys(pids):
            procfs.require_profilable(pid)
            try:
                self._pidfds[pid] = os.pidfd_open(pid)
            except ProcessLookupError:
                procfs.require_profilable(pid)
        self.exit_fds = list(self._pidfds.values())
        self.names = [procfs.thread_name(pid) for pid in self._pidfds]
        named = zip(self.names, self._pidfds, strict=True)
        self.description = ", ".join(f"{name} {pid}" for name, pid in named)

    def follow(self, context: Context) -> None:
        for pid, pidfd in self._pidfds.items():
            # The PID of one that has exited meanwhile may be a stranger's by now.
            if not has_exited(pidfd):
                context.processes.follow(pid)


def has_exited(pidfd: int) -> bool:
    poll = select.poll()
    poll.register(pidfd, select.POLLIN)
    return bool(poll.poll(0))
