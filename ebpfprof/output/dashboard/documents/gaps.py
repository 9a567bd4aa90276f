"""When each profile was not recorded of the selected processes."""

from ebpfprof.common.units import SECOND
from ebpfprof.output.dashboard.packing import Document
from ebpfprof.output.dashboard.parameters import Parameters
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.runs import Span
from ebpfprof.recording.selection import Selection


def document(recording: Recording, selection: Selection, parameters: Parameters) -> Document:
    return {
        name: ranges(recording.gaps_in(selection._replace(profile=name)))
        for name in recording.run.profiles
    }


def ranges(spans: list[Span]) -> list[Document]:
    return [{"from": start / SECOND, "to": end / SECOND} for start, end in spans]
