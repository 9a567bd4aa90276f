"""Every process of the PID namespace or of a cgroup subtree, as the targets of a run."""

from collections.abc import Sequence

from ebpfprof.capture.collectors.rules import Rule
from ebpfprof.capture.context import Context
from ebpfprof.capture.process import procfs
from ebpfprof.capture.process.cgroups import Cgroups
from ebpfprof.capture.session.targets import Targets


class SystemTargets(Targets):
    command = "system"

    def __init__(self, cgroup: str | None, rules: Sequence[Rule]) -> None:
        self.cgroups = Cgroups(cgroup)
        self.in_cgroup = cgroup is not None
        self.rules = rules
        self.description = f"cgroup {self.cgroups.folder}" if self.in_cgroup else "every process"
        self.switched: dict[int, tuple[int, dict[str, bool]]] = {}
        """What the user has set, by PID, with the time at which that process started."""
        self.interrupted = False

    def follow(self, context: Context) -> None:
        context.processes.sideband.follow_all()

    def interrupt(self, signal_number: int) -> None:
        self.interrupted = True

    def switches_of(self, pid: int) -> dict[str, bool]:
        """What the user has set for the process that has this PID now."""
        started, switches = self.switched.get(pid, (0, {}))
        return switches if switches and started == procfs.stat(pid).start_ticks else {}

    def set_switch(self, pid: int, switch: str, on: bool) -> None:
        self.switched[pid] = procfs.stat(pid).start_ticks, self.switches_of(pid) | {switch: on}

    def forget_exited(self) -> None:
        self.switched = {pid: old for pid, old in self.switched.items() if self.switches_of(pid)}
