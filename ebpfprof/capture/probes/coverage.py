"""Tells the recording for how long a collector's probes were armed."""

from ebpfprof.capture.probes.probe import Gap, Window
from ebpfprof.capture.process.images import Image
from ebpfprof.capture.sink import RecordSink
from ebpfprof.recording.model import Armed


class Coverage:
    def __init__(self, name: str, sink: RecordSink) -> None:
        self._name, self._sink = name, sink
        self._spans: dict[Image, tuple[int, int, int]] = {}

    def add(self, span: Window | Gap) -> None:
        since, _, armed = self._spans.get(span.image, (span.since, 0, 0))
        armed += span.end - span.start if isinstance(span, Window) else 0
        self._spans[span.image] = since, span.end, armed

    def flush(self) -> None:
        sink = self._sink
        for image, (since, end, armed) in self._spans.items():
            if image.name:  # A command that has yet to exec is no process of the recording.
                span = sink.since_start(since), sink.since_start(end)
                armed = min(armed, span[1] - span[0])
                sink.emit(Armed(self._name, sink.process_id(image), *span, armed))
        self._spans.clear()
