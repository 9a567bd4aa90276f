"""How far the recording has come. A live page polls this."""

from ebpfprof.common.units import SECOND
from ebpfprof.output.dashboard.packing import Document
from ebpfprof.output.dashboard.parameters import Parameters
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection


def document(recording: Recording, selection: Selection, parameters: Parameters) -> Document:
    return extent(recording)


def extent(recording: Recording) -> Document:
    """Part of each document that cannot be cut off at `until`, to say what it covers."""
    return {"duration_s": recording.duration_ns / SECOND, "finished": recording.finished}
