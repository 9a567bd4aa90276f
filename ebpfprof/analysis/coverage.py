"""For how long a collector's probes were armed in each process."""

from collections import Counter, defaultdict
from collections.abc import Iterable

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
    """Of the time from when they were first armed."""
    spans: dict[int, tuple[int, int]] = {}
    for armed in recording.armed(probe):
        start, end = spans.get(armed.process, (armed.start_ns, armed.end_ns))
        spans[armed.process] = min(start, armed.start_ns), max(end, armed.end_ns)
    times = armed_time(recording, probe)
    return {
        p: times[p] / (end - start) if end > start else 1.0 for p, (start, end) in spans.items()
    }
