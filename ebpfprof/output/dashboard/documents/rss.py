"""The summed resident memory of the selected processes over time."""

import numpy as np

from ebpfprof.common.units import SECOND
from ebpfprof.output.dashboard.packing import Document
from ebpfprof.output.dashboard.parameters import Parameters
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection

MOST_POINTS = 2000
MOST_EXPORTED_PROCESSES = 200


def document(recording: Recording, selection: Selection, parameters: Parameters) -> Document:
    bucket = SECOND * (recording.duration_ns // (MOST_POINTS * SECOND) + 1)
    ends = np.minimum(np.arange(0, recording.duration_ns, bucket) + bucket, recording.duration_ns)
    total, measured = np.zeros(len(ends)), False
    chosen = [p for p in recording.processes.values() if p.pid in (selection.pids or [p.pid])]
    series = recording.each_series("rss_bytes", [process.id for process in chosen])
    for process in chosen:
        if process.id in series:
            times, values = series[process.id]
            measured = True
            latest = np.maximum(times.searchsorted(ends, "right") - 1, 0)
            # At a bucket's end alone, so that two images of one pid never add up.
            alive = (ends >= process.start_ns) & (ends <= (process.end_ns or ends.max(initial=0)))
            # A target that ends the run by exiting is still shown in the last bucket.
            alive[-1:] |= _ended_the_run(recording, process.end_ns, process.pid, process.id)
            total += np.where(alive, values[latest], 0)
    return {"start_s": 0, "bucket_s": bucket / SECOND, "weights": total if measured else total[:0]}


def _ended_the_run(recording: Recording, end_ns: int | None, pid: int, image: int) -> bool:
    return (
        recording.finished
        and end_ns is not None
        and recording.duration_ns - end_ns < SECOND // 2
        and not any(p.pid == pid and p.id > image for p in recording.processes.values())
    )


def exported(recording: Recording, selection: Selection) -> list[Parameters]:
    pids = selection.pids or sorted({process.pid for process in recording.processes.values()})
    return [{}, *({"pid": str(pid)} for pid in pids[:MOST_EXPORTED_PROCESSES])]
