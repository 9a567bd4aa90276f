"""Finishes the walks that met a mapping before its table was in the kernel.

The kernel's own unwinder goes on with them, over a copy of the stack that is never stored.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import zstandard

from ebpfprof.arch import PAGE_SIZE
from ebpfprof.capture.kernel.bpf import Bpf
from ebpfprof.capture.process.binaries import Binary
from ebpfprof.capture.process.images import Image, Images
from ebpfprof.capture.stacks.frames import Stack
from ebpfprof.capture.stacks.layouts import Layouts
from ebpfprof.recording.model import UnwindStatus

MAX_WAITING_BYTES = 48 << 20
_COMPRESS_ABOVE_BYTES = 4 << 20
_UNFINISHED = (UnwindStatus.TABLE_NOT_READY, UnwindStatus.UNKNOWN_MAPPING)


@dataclass
class _Walk:
    state: bytes
    """`struct walk`, up to its last frame."""
    start: int
    memory: bytes
    image: Image
    compressed: bool = False


class _Replayer:
    """bpf/probes/replay.bpf.c, and the walk and the copy of a stack that it works on."""

    def __init__(self, bpf: Bpf) -> None:
        loaded = bpf.load("replay")
        self.run = loaded.programs["replay_walk"].run
        self._replay = loaded.maps["replay"].view()
        self.walk = self._replay["walk"][0]
        self.stack = self.walk["stack"]
        self._state = self._replay["walk"].view(np.uint8)
        self._header_bytes = self.stack["frames"].ctypes.data - self._state.ctypes.data

    def restore(self, state: bytes) -> None:
        self._state[: len(state)] = np.frombuffer(state, np.uint8)

    def save(self) -> bytes:
        return self._state[: self._header_bytes + 8 * int(self.stack["depth"])].tobytes()

    def set_memory(self, start: int, memory: bytes) -> None:
        self._replay["start"], self._replay["size"] = start, len(memory)
        self._replay["bytes"][0, : len(memory)] = np.frombuffer(memory, np.uint8)


class Replays:
    def __init__(
        self,
        bpf: Bpf,
        images: Images,
        layouts: Layouts,
        activate: Callable[[Image], None],
        finished: Callable[[Stack], None],
    ) -> None:
        self._images, self._layouts = images, layouts
        self._activate, self._finished = activate, finished
        self._replayer = functools.cache(lambda: _Replayer(bpf))
        if not bpf.lean:
            self._replayer()
        types = bpf.core.types
        self._page_bytes = types.struct("stack_page").itemsize
        self._page_header = types.unpacker("stack_page", "key", "address")
        self._pages: defaultdict[int, list[tuple[int, bytes]]] = defaultdict(list)
        self._received: list[_Walk] = []
        self._orphans: set[int] = set()
        self._waiting: defaultdict[Binary, list[_Walk]] = defaultdict(list)
        self._waiting_bytes = 0
        self._pack = zstandard.ZstdCompressor(level=-1).compress
        self._unpack = zstandard.ZstdDecompressor().decompress
        self.waiting_keys: set[int] = set()

    @property
    def _stack(self) -> Any:
        return self._replayer().stack

    @property
    def images(self) -> set[Image]:
        return {walk.image for walks in self._waiting.values() for walk in walks}

    @property
    def awaited(self) -> Collection[Binary]:
        return self._waiting.keys()

    def receive(self, records: list[bytes], now: int) -> None:
        """Takes walks in and activates their processes. `advance` then goes on with them."""
        for record in records:
            if len(record) == self._page_bytes:
                key, address = self._page_header.unpack_from(record)
                self._pages[key].append((address, record[self._page_header.size :][:PAGE_SIZE]))
                continue
            self._replayer().restore(record)
            image = self._images.at(int(self._stack["pid"]), int(self._stack["time"]), now)
            self._activate(image)
            start, memory = _join(self._pages.pop(int(self._stack["key"]), []))
            self._received.append(_Walk(record, start, memory, image))

    def advance(self, now: int) -> None:
        walks, self._received = self._received, []
        for walk in walks:
            self._replayer().restore(walk.state)
            self._advance(walk, now)

    def retry(self, binary: Binary, now: int) -> None:
        """Goes on with the walks that wait for this binary; ends them if it is still not ready."""
        for walk in self._waiting.pop(binary, ()):
            self._replayer().restore(walk.state)
            self._waiting_bytes -= len(walk.memory)
            self.waiting_keys.discard(int(self._stack["key"]))
            if binary.ready:
                self._advance(walk, now)
            else:
                self._finish(walk, UnwindStatus.TABLE_NOT_READY)

    def give_up(self, now: int) -> None:
        while self._waiting:
            self.retry(next(iter(self._waiting)), now)

    def drop_orphans(self) -> None:
        """Pages whose walk did not fit in the ring."""
        for key in self._orphans:
            self._pages.pop(key, None)
        self._orphans = set(self._pages)

    def _advance(self, walk: _Walk, now: int) -> None:
        """`walk` has been restored."""
        state, time = self._replayer().walk, int(self._stack["time"])
        space, copied = walk.image.space_at(time), False
        while True:
            mapping = space.find(int(state["pc"]) - (not state["interrupted"]))
            if mapping is None:
                if reread := self._images.reread(walk.image, now):
                    walk.image, space = reread, reread.space
                    self._activate(reread)
                    continue
                return self._finish(walk, UnwindStatus.UNKNOWN_MAPPING)
            if mapping.binary and not mapping.binary.ready:
                return self._wait(walk, mapping.binary)
            if not copied:
                memory = self._unpack(walk.memory) if walk.compressed else walk.memory
                self._replayer().set_memory(walk.start, memory)
                copied = True
            depth = int(self._stack["depth"])
            self._replayer().run(self._layouts.of(space))
            ending = int(self._stack["ending"])
            if ending == UnwindStatus.UNREADABLE_STACK:
                # It left the copy, as on a switch of stacks. With the table it would have gone on.
                return self._finish(walk, UnwindStatus.TABLE_NOT_READY)
            if ending not in _UNFINISHED or self._stack["depth"] == depth:
                return self._finish(walk, ending)

    def _wait(self, walk: _Walk, binary: Binary) -> None:
        if self._waiting_bytes > _COMPRESS_ABOVE_BYTES and not walk.compressed:
            # The copy gives back the room that the compressor reserved.
            walk.memory, walk.compressed = bytes(memoryview(self._pack(walk.memory))), True
        if self._waiting_bytes + len(walk.memory) > MAX_WAITING_BYTES:
            self._finish(walk, UnwindStatus.TABLE_NOT_READY)
            return
        walk.state = self._replayer().save()
        self._waiting[binary].append(walk)
        self._waiting_bytes += len(walk.memory)
        self.waiting_keys.add(int(self._stack["key"]))

    def _finish(self, walk: _Walk, ending: int) -> None:
        frames = self._stack["frames"][: self._stack["depth"]].tobytes()
        self._finished(Stack(int(self._stack["key"]), ending, frames, walk.image))


def _join(pages: list[tuple[int, bytes]]) -> tuple[int, bytes]:
    """Pages that were not resident were never written, and read as zeros."""
    if not pages:
        return 0, b""
    start, present = pages[0][0], dict(pages)
    addresses = range(start, pages[-1][0] + 1, PAGE_SIZE)
    return start, b"".join(present.get(address) or bytes(PAGE_SIZE) for address in addresses)
