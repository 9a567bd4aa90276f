"""A daemon's running processes, and when each had which collector on."""

import msgspec

from ebpfprof.dashboard.packing import Document
from ebpfprof.dashboard.parameters import SECOND, Parameters
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection


class _Changes(msgspec.Struct):
    changes: list[tuple[int, bool]] = []


def document(recording: Recording, selection: Selection, parameters: Parameters) -> Document:
    settings, facts = recording.run.settings, recording.facts("switch")
    defaults = {"heap": settings.get("heap", "off") != "off", "gc": bool(settings.get("gc"))}

    def state(process: int, collector: str) -> Document:
        try:
            changes = msgspec.convert(facts.get(f"{process}.{collector}", {}), _Changes).changes
        except msgspec.ValidationError:
            changes = []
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
