"""Recognises a process across the runs of a daemon, each of which gives it an id of its own."""

from collections.abc import Mapping, Sequence

from ebpfprof.recording.model import Process
from ebpfprof.recording.runs import StoredRun


class Lineage:
    """A process that outlasted a run goes on under the next id with its PID, name and birth."""

    def __init__(
        self, processes: Mapping[int, Process], runs: Sequence[StoredRun], births: Mapping[int, str]
    ) -> None:
        self._ids: dict[int, list[int]] = {}
        outlasted: dict[tuple[int, str], int] = {}
        ordered = sorted(processes, reverse=True) if len(runs) > 1 else []
        for run, following in zip(runs, [*runs[1:], None], strict=False):
            at_its_end = {}
            while ordered and (following is None or ordered[-1] <= following.last_process):
                process = processes[ordered.pop()]
                key = process.pid, process.name
                earlier = outlasted.pop(key, 0)
                known = {births[n] for n in (earlier, process.id) if n in births}
                if earlier and len(known) < 2:
                    self._ids[process.id] = self._ids.setdefault(earlier, [earlier])
                    self._ids[earlier].append(process.id)
                if process.end_ns is None or process.end_ns >= run.end_ns:
                    at_its_end[key] = process.id
            outlasted |= at_its_end

    def ids(self, process: int) -> list[int]:
        """All ids that the process has had, oldest first."""
        return self._ids.get(process, [process])

    def latest(self, process: int) -> int:
        return self.ids(process)[-1]
