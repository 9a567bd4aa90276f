"""Reads and builds the C structs that collectors share with their BPF programs."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from ebpfprof.capture.kernel.bpf import BpfObject
from ebpfprof.capture.kernel.maps import pack
from ebpfprof.capture.kernel.ring import Ring
from ebpfprof.capture.stacks.events import EventQueue
from ebpfprof.common.arrays import Rows


class RingReader:
    """Keeps the records of a ring buffer until `take`. Call `read` before the ring fills up."""

    def __init__(self, bpf: BpfObject, ring: str, struct: str) -> None:
        self._ring, self._dtype = Ring(bpf.maps[ring]), bpf.types.struct(struct)
        self._batches: list[Rows] = []
        self.fd = self._ring.fd

    def read(self) -> None:
        if len(records := self._ring.read_array(self._dtype)):
            self._batches.append(records)

    def take(self) -> Rows:
        self.read()
        batches, self._batches = self._batches, []
        return np.concatenate([np.empty(0, self._dtype), *batches], dtype=self._dtype)


def make_events(queue: EventQueue, profile: str, count: int, **columns: ArrayLike) -> Rows:
    """An array of `struct event`."""
    events = np.zeros(count, queue.dtype)
    for name, values in (columns | {"profile": queue.profile_ids[profile]}).items():
        events[name] = values
    return events


def pack_tag(struct: np.dtype[np.void], members: Mapping[str, int]) -> int:
    """A probe's tag, for a program that reads it with `TAG_AS`."""
    return int.from_bytes(pack(members, struct), "little")
