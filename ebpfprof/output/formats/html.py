"""The whole dashboard in one file, with every profile. It opens on the selected one."""

from typing import BinaryIO

from ebpfprof.output.dashboard.assets import read_assets
from ebpfprof.output.dashboard.bundle import single_page
from ebpfprof.output.dashboard.export import snapshot
from ebpfprof.output.dashboard.packing import Document, pack
from ebpfprof.output.formats import Format
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection

# Now, because the server may no longer be allowed to read them when it is asked.
_ASSETS = read_assets()


def page(document: Document) -> bytes:
    return single_page(_ASSETS, pack(document)).encode()


def write(recording: Recording, selection: Selection, out: BinaryIO) -> None:
    out.write(page(snapshot(recording, selection)))


FORMAT = Format(extensions=(".html", ".htm"), binary=False, write=write)
