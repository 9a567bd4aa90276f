"""The parts of a daemon's runs in which some process had a profile's collector switched on."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from ebpfprof.common.collectors import KEPT_CHANGES, default_switches, switches_of
from ebpfprof.recording.model import Process
from ebpfprof.recording.runs import StoredRun, TimeSpan

SwitchChanges = Mapping[tuple[int, str], list[tuple[int, bool]]]
"""By process id and switch: the times of its changes, and whether it was on from then."""


def switched_on(
    runs: list[StoredRun], profile: str, processes: Mapping[int, Process], facts: SwitchChanges
) -> list[TimeSpan]:
    """The parts may overlap. A run is whole if the collector was on by default."""
    switches = switches_of(profile)
    spans: dict[int, list[TimeSpan]] = {
        at: []
        for at, each in enumerate(runs)
        if switches and not any(map(default_switches(each.run.settings).get, switches))
    }
    starts = [run.start_ns for run in runs]
    for (id, switch), changes in facts.items() if spans else ():
        if switch in switches and changes and (process := processes.get(id)):
            at = bisect_right(starts, changes[0][0]) - 1
            if at in spans:
                spans[at] += _spans(runs[at], process, changes, (starts[at], False))
    return [part for at, run in enumerate(runs) for part in spans.get(at) or [run.span]]


def switched_on_for(
    runs: list[StoredRun], profile: str, chosen: Sequence[Process], facts: SwitchChanges
) -> list[TimeSpan]:
    """`switched_on` for some processes. If none was switched, each run's default holds."""
    switches = switches_of(profile)
    defaults = [default_switches(each.run.settings) for each in runs]
    if not any((process.id, switch) in facts for process in chosen for switch in switches):
        return [
            each.span
            for each, on in zip(runs, defaults, strict=True)
            if profile in each.run.profiles and (not switches or any(map(on.get, switches)))
        ]
    spans: list[TimeSpan] = []
    ids_before = [run.last_process for run in runs]
    for process in chosen:
        at = bisect_left(ids_before, process.id) - 1
        if at < 0 or profile not in runs[at].run.profiles:
            continue
        for switch in switches:
            first = max(process.start_ns, runs[at].start_ns), defaults[at][switch]
            spans += _spans(runs[at], process, facts.get((process.id, switch), []), first)
    return spans


def _spans(
    run: StoredRun, process: Process, changes: list[tuple[int, bool]], first: tuple[int, bool]
) -> Iterator[TimeSpan]:
    """`first` is how the switch stood before the changes, and since when."""
    if changes and changes[0][0] > run.end_ns:
        return
    if len(changes) >= KEPT_CHANGES:  # What came before them is forgotten.
        first = first[0], True
    last = min(process.end_ns or run.end_ns, run.end_ns)
    for (start, on), (end, _) in pairwise([first, *changes, (last, False)]):
        if on and start < min(end, last):
            yield start, min(end, last)
