"""Lists the code that a command will map, so that its first stacks need not wait for us.

bpf/unwind/expected_code.h finds that code in the command's memory map.
"""

import contextlib
import mmap
import time
from collections.abc import Iterator

import numpy as np

from ebpfprof.arch import PAGE_SIZE
from ebpfprof.capture.collectors.collector import Collector
from ebpfprof.capture.context import Context
from ebpfprof.capture.kernel.bpf import BpfObject
from ebpfprof.capture.process.binaries import Binary
from ebpfprof.capture.process.images import Image
from ebpfprof.capture.process.space import AddressSpace, Mapping
from ebpfprof.common.units import SECOND

_KEPT_NS = 2 * SECOND
"""How long the list is kept after the exec. `Images` keeps the listed files open for longer."""


class ExpectedCodeCollector(Collector):
    name = "expected_code"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._maps = context.bpf.core.maps
        self._command: Image | None = None

    def image_changed(self, image: Image) -> None:
        if image is self._command:
            self.tick(time.monotonic_ns())
        elif image.expected and image.end is None:
            self._command = image
            self.context.tables.request(self.context.binaries.vdso)

    def start(self) -> None:
        if self._command is None:
            return
        finder = self.context.bpf.load("own_mapping")
        mappings = [m for binary in self._command.expected for m in _code_of(binary)]
        runtimes = self.context.layouts.runtimes_in(AddressSpace(mappings))
        walkers: dict[Binary | None, int] = {each.binary: each.walker + 1 for each in runtimes}
        for mapping in mappings:
            with contextlib.suppress(OSError, ValueError), _mapped_here(mapping) as address:
                self._add_segment(finder, address, mapping, walkers.get(mapping.binary, 0))
        if own := self.context.binaries.own_vdso:
            vdso = Mapping(own.start, own.end, own.start, self.context.binaries.vdso)
            self._add_segment(finder, own.start, vdso, walker=0)
        first = self.context.bpf.core.types.enum("layout_ids")["FIRST_MADE_LAYOUT"]
        self._maps["next_made_layout"].put(0, first)

    def tick(self, now: int) -> None:
        """Deletes the list once we have caught up with the command's mappings."""
        if not self._command or now < (self._command.end or now) + _KEPT_NS:
            return
        self._command = None
        self._maps["next_made_layout"].put(0, 0)
        for source in self._maps["expected_segments"]:
            self._maps["expected_segments"].delete(source)
        for key in self._maps["made_layouts"]:
            layout = self._maps["made_layouts"].get(key)
            self._maps["layouts"].delete((layout, 0))
            self._maps["layout_runtimes"].delete(layout)

    def _add_segment(self, finder: BpfObject, address: int, mapping: Mapping, walker: int) -> None:
        """The kernel knows a file by its inode, which we learn from a mapping of our own."""
        finder.programs["find_own_mapping"].run(address)
        found, binary = finder.maps["own_mapping"].get(0), mapping.binary
        if binary and binary.has_table and found["start"] == address and found["source"]["object"]:
            segment = {
                "address": mapping.start - mapping.bias,
                "module": binary.id,
                "walker": walker,
            }
            self._maps["expected_segments"].put(found["source"], segment)


def _code_of(binary: Binary) -> Iterator[Mapping]:
    """Its executable segments, as if the file were mapped at address 0."""
    for segment in binary.description.segments if binary.description else ():
        if segment.executable:
            start = segment.offset // PAGE_SIZE * PAGE_SIZE
            yield Mapping(start, segment.offset + segment.size, 0, binary)


@contextlib.contextmanager
def _mapped_here(mapping: Mapping) -> Iterator[int]:
    """The address of a mapping that is never read."""
    assert mapping.binary and mapping.binary.fd is not None
    with mmap.mmap(mapping.binary.fd, 1, access=mmap.ACCESS_COPY, offset=mapping.start) as page:
        yield np.frombuffer(page, np.uint8).ctypes.data
