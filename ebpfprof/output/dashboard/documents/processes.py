"""The processes that ran in the selection, sampled or not, and their numbers of threads."""

from ebpfprof.common.units import SECOND
from ebpfprof.output.dashboard.packing import Document
from ebpfprof.output.dashboard.parameters import Parameters
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection


def document(recording: Recording, selection: Selection, parameters: Parameters) -> Document:
    """Each of `threads` holds from its time in `times_s` on. Unread processes are left out.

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
        rows.append(
            {
                "pid": process.pid,
                "process": process.name,
                "labels": process.labels,
                "from": process.start_ns / SECOND,
                "to": (process.end_ns or recording.duration_ns) / SECOND,
                "times_s": (times[kept] / SECOND).tolist(),
                "threads": counts[kept].tolist(),
            }
        )
    return {"processes": rows}


def exported(recording: Recording, selection: Selection) -> list[Parameters]:
    return [{}]
