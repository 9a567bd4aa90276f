"""Tells the kernel what each process has mapped. Equal address spaces share a layout."""

import itertools
from collections import Counter
from typing import NamedTuple

import numpy as np

from ebpfprof.arch import ABI
from ebpfprof.capture.kernel.bpf import BpfObject
from ebpfprof.capture.process.binaries import Binary
from ebpfprof.capture.process.images import Image
from ebpfprof.capture.process.space import AddressSpace, Mapping
from ebpfprof.common.files import Segment

NO_LAYOUT = 0
_MAX_UNSWEPT_BYTES = 2 << 20
_ROW_MEMBERS = ["start", "end", "bias", "module", "state", "unsettled", "walkers"]


class RuntimeBinary(NamedTuple):
    """A binary that holds a runtime with a walker."""

    binary: Binary
    walker: int
    segments: list[Segment]


class _Content(NamedTuple):
    mappings: bytes
    runtimes: bytes
    """`struct runtime_set`, or nothing."""


class Layouts:
    def __init__(self, core: BpfObject) -> None:
        self._chunks = core.maps["layouts"]
        self._set_layout = core.programs["set_layout"]
        self._states = core.types.enum("mapping_state")
        self._mapping = self._chunks.value["mappings"].base
        self._types = core.types
        self._runtime_sets = core.maps["layout_runtimes"]
        self._runtimes: list[RuntimeBinary] = []
        self._ids = itertools.count(2, 2)
        self._by_content: dict[_Content, int] = {}
        self._by_space: dict[AddressSpace, int] = {}
        self._published: dict[Image, int] = {}
        self._bytes_since_sweep = 0

    def publish(self, image: Image, as_of: int) -> None:
        """`as_of` is the time up to which the image is known: a later exec voids the layout."""
        self._published[image] = layout = self.of(image.space)
        self._set_layout.run(image.pid, as_of, layout)

    def of(self, space: AddressSpace) -> int:
        """The layout's id, which holds until the next `sweep`."""
        if space not in self._by_space:
            runtimes = self.runtimes_in(space)
            content = _Content(self._encode(space, runtimes), self._encode_set(space, runtimes))
            self._by_space[space] = self._by_content.get(content) or self._upload(content)
        return self._by_space[space]

    def add_walker(self, name: str, binary: Binary, segments: list[Segment]) -> None:
        """The walker of this name takes part in the walks of layouts that map the binary."""
        (walker,) = self._types.enum(f"{name}_walker").values()
        self._runtimes.append(RuntimeBinary(binary, walker, segments))
        self._by_space.clear()

    @property
    def walkers(self) -> int:
        """A bit for each walker that a layout may name."""
        return sum({1 << each.walker for each in self._runtimes})

    def remove_walkers(self, binary: Binary) -> None:
        self._runtimes = [each for each in self._runtimes if each.binary is not binary]
        self._by_space.clear()

    def runtimes_in(self, space: AddressSpace) -> list[RuntimeBinary]:
        """One for each walker: of several builds of a runtime, the one that was met first."""
        mapped = [each for each in self._runtimes if each.binary in space.binaries]
        return list({each.walker: each for each in reversed(mapped)}.values())

    def is_published(self, image: Image) -> bool:
        return image in self._published

    def tables_changed(self) -> None:
        self._by_space.clear()
        if self._bytes_since_sweep > _MAX_UNSWEPT_BYTES:
            self.sweep()

    def withdraw(self, image: Image) -> None:
        self._published.pop(image, None)

    def sweep(self) -> None:
        """Deletes unpublished layouts. A child that inherited one has its next sample deferred."""
        used, self._bytes_since_sweep = set(self._published.values()), 0
        self._by_space.clear()
        for content, layout in list(self._by_content.items()):
            if layout not in used:
                del self._by_content[content]
                self._delete(layout, content)

    def _encode(self, space: AddressSpace, runtimes: list[RuntimeBinary]) -> bytes:
        per_chunk = self._chunks.value["mappings"].shape[0]
        # Nothing tells which runtime has generated some code, so each is offered its frames.
        walkers: Counter[Binary | None] = Counter()
        for binary, walker, _ in runtimes:
            walkers.update({binary: 1 << walker, None: 1 << walker})
        rows = [(*self._row(mapping), walkers[mapping.binary]) for mapping in space.mappings]
        entries = np.zeros(len(rows) + -len(rows) % per_chunk, self._mapping)
        entries["start"] = entries["end"] = ABI.user_address_limit
        if rows:
            entries[_ROW_MEMBERS][: len(rows)] = rows
        return entries.tobytes()

    def _row(self, mapping: Mapping) -> tuple[int, ...]:
        binary = mapping.binary
        if binary is None:
            state = "MAPPING_ANONYMOUS"
        elif not binary.ready:
            state = "MAPPING_PENDING"
        else:
            state = "MAPPING_TABLE" if binary.has_table else "MAPPING_NO_TABLE"
        bias, module = mapping.bias % 2**64, binary.id if binary else 0
        return mapping.start, mapping.end, bias, module, self._states[state], mapping.unsettled

    def _encode_set(self, space: AddressSpace, runtimes: list[RuntimeBinary]) -> bytes:
        if not runtimes:
            return b""
        entry = np.zeros(1, self._runtime_sets.value)
        for binary, walker, segments in runtimes:
            mapping = next(mapping for mapping in space.mappings if mapping.binary is binary)
            entry["walkers"] |= 1 << walker
            entry["binaries"][["bias", "module"]][0, walker] = (
                mapping.bias_among(segments) % 2**64,
                binary.id,
            )
        return entry.tobytes()

    def _upload(self, content: _Content) -> int:
        layout, size = next(self._ids) + bool(content.runtimes), self._chunks.value.itemsize
        try:
            for part, at in enumerate(range(0, len(content.mappings), size)):
                self._chunks.put((layout, part), content.mappings[at : at + size])
            if content.runtimes:
                self._runtime_sets.put(layout, content.runtimes)
        except OSError:
            self._delete(layout, content)
            return NO_LAYOUT
        self._by_content[content] = layout
        self._bytes_since_sweep += len(content.mappings)
        return layout

    def _delete(self, layout: int, content: _Content) -> None:
        for part in range(len(content.mappings) // self._chunks.value.itemsize):
            self._chunks.delete((layout, part))
        if content.runtimes:
            self._runtime_sets.delete(layout)
