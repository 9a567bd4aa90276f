"""When each collector was switched on for each process, and how long its probes were armed."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from ebpfprof.common.collectors import default_switches
from ebpfprof.recording.model import Armed
from ebpfprof.recording.reader import Recording


def armed_time(recording: Recording, probe: str) -> Counter[int]:
    times: Counter[int] = Counter()
    for armed in recording.armed(probe):
        times[armed.process] += armed.armed_ns
    return times


def armed_intervals(recording: Recording, probe: str) -> dict[int, list[Armed]]:
    """By process. One that lived through several of a daemon's runs goes by its latest id."""
    intervals = defaultdict[int, list[Armed]](list)
    for armed in recording.armed(probe):
        intervals[recording.lineage.latest(armed.process)].append(armed)
    return intervals


def armed_within(intervals: Iterable[Armed], start_ns: int, end_ns: int) -> float:
    """Where an interval lies partly in that time, its windows are taken to be spread evenly."""
    return sum(
        armed.armed_ns * overlap / (armed.end_ns - armed.start_ns)
        for armed in intervals
        if (overlap := min(armed.end_ns, end_ns) - max(armed.start_ns, start_ns)) > 0
    )


def armed_share(recording: Recording, probe: str) -> dict[int, float]:
    """For each process, the share of the time since the first arming in which they were armed."""
    spans: dict[int, tuple[int, int]] = {}
    for armed in recording.armed(probe):
        start, end = spans.get(armed.process, (armed.start_ns, armed.end_ns))
        spans[armed.process] = min(start, armed.start_ns), max(end, armed.end_ns)
    times = armed_time(recording, probe)
    return {
        p: times[p] / (end - start) if end > start else 1.0 for p, (start, end) in spans.items()
    }


class SwitchTimes:
    def __init__(self, recording: Recording) -> None:
        self.defaults = default_switches(recording.run.settings)
        self._changes = recording.switch_changes()

    def changes(self, process: int, switch: str) -> list[tuple[int, bool]]:
        return self._changes.get((process, switch), [])

    def was_on(self, process: int, switch: str) -> bool:
        """One that starts on and is only ever turned off may never have been live."""
        changes = self.changes(process, switch)
        return any(on for _, on in changes) if changes else self.defaults[switch]

    def time_on(self, process: int, switch: str, start_ns: int, end_ns: int) -> int:
        changes = [(start_ns, self.defaults[switch]), *self.changes(process, switch)]
        times = [min(max(time, start_ns), end_ns) for time, _ in changes] + [end_ns]
        return sum(times[at + 1] - times[at] for at, (_, on) in enumerate(changes) if on)
