"""A profile's weight in buckets of time, `bucket` seconds wide."""

from ebpfprof.common.units import SECOND
from ebpfprof.output.dashboard.packing import Document
from ebpfprof.output.dashboard.parameters import Parameters, nanoseconds
from ebpfprof.recording import query
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection


def document(recording: Recording, selection: Selection, parameters: Parameters) -> Document:
    histogram = query.histogram(recording, selection, nanoseconds(parameters, "bucket") or SECOND)
    return {
        "start_s": histogram.start_ns / SECOND,
        "bucket_s": histogram.bucket_ns / SECOND,
        "weights": histogram.weights,
    }
