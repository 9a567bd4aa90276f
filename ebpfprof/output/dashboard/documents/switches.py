"""A daemon's running processes, and when each had which collector on."""

from ebpfprof.analysis.switching import Switching
from ebpfprof.common.units import SECOND
from ebpfprof.output.dashboard.packing import Document
from ebpfprof.output.dashboard.parameters import Parameters
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection


def document(recording: Recording, selection: Selection, parameters: Parameters) -> Document:
    switching = Switching(recording)
    defaults = switching.defaults

    def state(process: int, collector: str) -> Document:
        changes = switching.changes(process, collector)
        return {
            "on": changes[-1][1] if changes else defaults[collector],
            "changes": [{"time_s": time / SECOND, "on": on} for time, on in changes],
        }

    return {
        "processes": [
            {"pid": process.pid, "name": process.name, "labels": process.labels}
            | {collector: state(process.id, collector) for collector in defaults}
            for process in recording.processes.values()
            if process.end_ns is None and process.pid
        ]
    }
