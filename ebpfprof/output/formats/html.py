"""The whole dashboard in one file, with every profile. It opens on the selected one."""

from typing import BinaryIO

from ebpfprof.output.dashboard.export import snapshot
from ebpfprof.output.dashboard.page import standalone_page
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection


def write(recording: Recording, selection: Selection, out: BinaryIO) -> None:
    out.write(standalone_page(snapshot(recording, selection)))
