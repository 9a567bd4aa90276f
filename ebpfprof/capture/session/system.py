"""Every process of the PID namespace or of a cgroup subtree, as the targets of a run."""

from collections.abc import Sequence

from ebpfprof.capture.collectors.rules import Rule
from ebpfprof.capture.process.cgroups import Cgroups
from ebpfprof.capture.process.tracker import ProcessTracker


class System:
    command = "system"
    can_wait = False

    def __init__(self, cgroup: str | None, rules: Sequence[Rule]) -> None:
        self.cgroups = Cgroups(cgroup)
        self.in_cgroup = cgroup is not None
        self.rules = rules
        self.description = f"cgroup {self.cgroups.folder}" if self.in_cgroup else "every process"
        self.exit_fds: list[int] = []
        self.switched: dict[int, tuple[int, dict[str, bool]]] = {}
        """What the user has set, by PID, with the time at which that process started."""
        self.interrupted = False

    def enrol(self, processes: ProcessTracker) -> None:
        processes.images.follow_everything()

    def begin(self) -> None:
        pass

    def interrupt(self, signal_number: int) -> None:
        self.interrupted = True
