"""The processes of a recording: their thread counts, resident memory and switches."""

import numpy as np
from msgspec import Struct, defstruct

from ebpfprof.analysis.coverage import SwitchTimes
from ebpfprof.common.collectors import switches
from ebpfprof.common.units import SECOND
from ebpfprof.output.dashboard.documents.overview import Range
from ebpfprof.output.dashboard.documents.profile import Timeline
from ebpfprof.output.dashboard.parameters import Parameters
from ebpfprof.recording.model import Process
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection

_MOST_POINTS = 2000
_MOST_EXPORTED = 200


class ProcessLife(Range):
    pid: int
    process: str
    labels: dict[str, str]
    times_s: list[float]
    threads: list[float]
    """Each count holds from its time in `times_s` on."""


class Processes(Struct):
    processes: list[ProcessLife]


class SwitchChange(Struct):
    time_s: float
    on: bool


class SwitchState(Struct):
    on: bool
    changes: list[SwitchChange]


_OF_A_PROCESS = [("pid", int), ("name", str), ("labels", dict[str, str])]
ProcessSwitches = defstruct(
    "ProcessSwitches", _OF_A_PROCESS + [(s, SwitchState) for s in switches()]
)


class Switches(Struct):
    processes: list[ProcessSwitches]  # type: ignore[valid-type]


def processes(recording: Recording, selection: Selection, parameters: Parameters) -> Processes:
    """The processes that ran in the selection, sampled or not, if their threads were counted.

    With `most=1`, only the highest count of each process is given.
    """
    start, end = recording.span(selection)
    chosen = {
        process.id: process
        for process in recording.processes_in(selection)
        if process.start_ns < end and (process.end_ns is None or process.end_ns > start)
    }
    rows = []
    for id, (times, counts) in recording.each_steps("threads", chosen).items():
        process = chosen[id]
        first = max(int(times.searchsorted(start, "right")) - 1, 0)
        kept = slice(first, max(int(times.searchsorted(end)), first + 1))
        if parameters.get("most") == "1":
            highest = first + int(counts[kept].argmax())
            kept = slice(highest, highest + 1)
        life = process.start_ns / SECOND, (process.end_ns or recording.duration_ns) / SECOND
        steps = (times[kept] / SECOND).tolist(), counts[kept].tolist()
        rows.append(ProcessLife(*life, process.pid, process.name, process.labels, *steps))
    return Processes(rows)


def rss(recording: Recording, selection: Selection, _: Parameters) -> Timeline:
    """The summed resident memory of the selected processes. It is empty if none was measured."""
    bucket = SECOND * (recording.duration_ns // (_MOST_POINTS * SECOND) + 1)
    ends = np.minimum(np.arange(0, recording.duration_ns, bucket) + bucket, recording.duration_ns)
    chosen = recording.processes_in(Selection(pids=selection.pids))
    series = recording.each_series("rss_bytes", [process.id for process in chosen])
    total = np.zeros(len(ends) if series else 0, np.int64)
    for id, (times, values) in series.items():
        process = recording.processes[id]
        latest = np.maximum(times.searchsorted(ends, "right") - 1, 0)
        # Only the end of a bucket counts, so that two images of one pid never add up.
        alive = (ends >= process.start_ns) & (ends <= (process.end_ns or ends.max(initial=0)))
        # A target that ends the run by exiting is still shown in the last bucket.
        alive[-1:] |= _ended_the_run(recording, process)
        total += np.where(alive, values[latest], 0).astype(np.int64)
    return Timeline(0, bucket / SECOND, total)


def _ended_the_run(recording: Recording, last: Process) -> bool:
    return (
        recording.finished
        and last.end_ns is not None
        and recording.duration_ns - last.end_ns < SECOND // 2
        and not any(p.pid == last.pid and p.id > last.id for p in recording.processes.values())
    )


def exported_rss(recording: Recording, selection: Selection) -> list[Parameters]:
    pids = selection.pids or sorted({process.pid for process in recording.processes.values()})
    return [{}, *({"pid": str(pid)} for pid in pids[:_MOST_EXPORTED])]


def switch_states(recording: Recording, selection: Selection, _: Parameters) -> Switches:
    """A daemon's running processes, and when each had which collector on."""
    switching = SwitchTimes(recording)

    def state(process: int, switch: str) -> SwitchState:
        changes = [SwitchChange(t / SECOND, on) for t, on in switching.changes(process, switch)]
        return SwitchState(changes[-1].on if changes else switching.defaults[switch], changes)

    rows = [
        ProcessSwitches(p.pid, p.name, p.labels, *(state(p.id, s) for s in switching.defaults))
        for p in recording.processes.values()
        if p.end_ns is None and p.pid
    ]
    return Switches(rows)
