"""Tells the kernel what each process has mapped. Equal address spaces share a layout."""

import itertools

import numpy as np

from ebpfprof.kernel.bpf import BpfObject
from ebpfprof.kernel.x86_64 import USER_ADDRESS_LIMIT
from ebpfprof.process.images import Image
from ebpfprof.process.space import AddressSpace, Mapping

NO_LAYOUT = 0


class Layouts:
    def __init__(self, core: BpfObject) -> None:
        self._chunks = core.maps["layouts"]
        self._set_layout = core.programs["set_layout"]
        self._states = core.types.enum("mapping_state")
        self._mapping = self._chunks.value["mappings"].base
        self._ids = itertools.count(1)
        self._by_content: dict[bytes, int] = {}
        self._by_space: dict[AddressSpace, int] = {}
        self._published: dict[Image, int] = {}

    def publish(self, image: Image, as_of: int) -> None:
        """`as_of` is the time up to which the image is known: a later exec voids the layout."""
        self._published[image] = layout = self.of(image.space)
        self._set_layout.run(image.pid, as_of, layout)

    def of(self, space: AddressSpace) -> int:
        """The layout's id, which holds until the next `sweep`."""
        if space not in self._by_space:
            content = self._encode(space)
            self._by_space[space] = self._by_content.get(content) or self._upload(content)
        return self._by_space[space]

    def is_published(self, image: Image) -> bool:
        return image in self._published

    def tables_changed(self) -> None:
        self._by_space.clear()

    def withdraw(self, image: Image) -> None:
        self._published.pop(image, None)

    def sweep(self) -> None:
        """Deletes unpublished layouts. A child that inherited one has its next sample deferred."""
        used = set(self._published.values())
        self._by_space.clear()
        for content, layout in list(self._by_content.items()):
            if layout not in used:
                del self._by_content[content]
                self._delete(layout, content)

    def _encode(self, space: AddressSpace) -> bytes:
        per_chunk = self._chunks.value["mappings"].shape[0]
        rows = [self._row(mapping) for mapping in space.mappings]
        padding = (USER_ADDRESS_LIMIT, USER_ADDRESS_LIMIT, 0, 0, 0, 0, 0)
        return np.array(rows + [padding] * (-len(rows) % per_chunk), self._mapping).tobytes()

    def _row(self, mapping: Mapping) -> tuple[int, ...]:
        binary = mapping.binary
        if binary is None:
            state = "MAPPING_ANONYMOUS"
        elif not binary.ready:
            state = "MAPPING_PENDING"
        else:
            state = "MAPPING_NO_TABLE" if binary.problem else "MAPPING_TABLE"
        bias, module = mapping.bias % 2**64, binary.id if binary else 0
        return mapping.start, mapping.end, bias, module, self._states[state], mapping.unsettled, 0

    def _upload(self, content: bytes) -> int:
        layout, size = next(self._ids), self._chunks.value.itemsize
        try:
            for part, at in enumerate(range(0, len(content), size)):
                self._chunks.put((layout, part), content[at : at + size])
        except OSError:
            self._delete(layout, content)
            return NO_LAYOUT
        self._by_content[content] = layout
        return layout

    def _delete(self, layout: int, content: bytes) -> None:
        for part in range(len(content) // self._chunks.value.itemsize):
            self._chunks.delete((layout, part))
