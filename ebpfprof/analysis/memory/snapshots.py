"""A recording's snapshots, by process."""

from functools import cached_property

from ebpfprof.analysis.memory.contents import MemoryContents, contents
from ebpfprof.common.units import SECOND
from ebpfprof.recording.memory_facts import HolderSites, LatestSnapshot, MemoryHistory
from ebpfprof.recording.reader import Recording

_GRACE_NS = 300 * 10**9
_LATE = 3
"""A verdict holds for this many times the interval between its last snapshots."""


class Snapshots:
    def __init__(
        self, recording: Recording, pids: tuple[int, ...] = (), running: bool = False
    ) -> None:
        """With `pids`, of those processes alone. With `running`, of none that has ended."""
        self.recording, self._pids, self._running = recording, pids, running

    @cached_property
    def latest(self) -> dict[int, LatestSnapshot]:
        """A process that lived through several of a daemon's runs is listed once."""
        facts = sorted(self.recording.facts(LatestSnapshot).values(), key=lambda f: f.time_ns)
        chosen = (fact for fact in facts if self._is_chosen(fact.process))
        last = {self.recording.lineage.latest(fact.process): fact for fact in chosen}
        return {fact.process: fact for fact in last.values()}

    @cached_property
    def histories(self) -> dict[int, MemoryHistory]:
        facts = self.recording.facts(MemoryHistory).values()
        return {fact.process: fact for fact in facts if self._is_chosen(fact.process)}

    @cached_property
    def contents(self) -> list[MemoryContents]:
        """The largest process first."""
        processes = self.recording.processes
        facts = sorted(self.latest.values(), key=lambda fact: -fact.snapshot.rss_bytes)
        return [
            contents(
                processes[f.process].pid, processes[f.process].name, f.snapshot, f.time_ns / SECOND
            )
            for f in facts
        ]

    def sites(self, process: int) -> list[HolderSites]:
        return [f for f in self.recording.facts(HolderSites).values() if f.process == process]

    def is_current(self, process: int) -> bool:
        """Its next snapshot is not long overdue."""
        known = (self.histories.get(each) for each in self.recording.lineage.ids(process))
        lasts = (history.times_ns[-2:] for history in known if history and history.times_ns)
        lately = self.recording.duration_ns - _GRACE_NS
        return any(last[-1] + _LATE * (last[-1] - last[0]) > lately for last in lasts)

    def _is_chosen(self, process: int) -> bool:
        found = self.recording.processes[self.recording.lineage.latest(process)]
        ended = self._running and found.end_ns is not None
        return not ended and (not self._pids or found.pid in self._pids)
