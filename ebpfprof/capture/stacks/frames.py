"""Turns the kernel's stacks of frame words into the recording's frames and stacks."""

from typing import NamedTuple

import numpy as np

from ebpfprof.capture.kernel.btf import Btf
from ebpfprof.capture.process.images import Image
from ebpfprof.capture.sink import RecordSink
from ebpfprof.capture.stacks.interpreted import interleave
from ebpfprof.capture.stacks.modules import Modules
from ebpfprof.capture.stacks.words import frame_format, is_interpreted, module_word
from ebpfprof.common.arrays import U32, U64
from ebpfprof.recording.model import Frames, Stacks, UnwindStatus


class Stack(NamedTuple):
    key: int
    ending: int
    words: bytes
    image: Image


class StackTable:
    """Works in batches, so that no Python code runs for a frame."""

    def __init__(self, types: Btf, sink: RecordSink, modules: Modules) -> None:
        self._sink, self._modules = sink, modules
        self._null_ending = types.enum("special_ending")["AT_NULL_FRAME_POINTER"]
        self._new: list[Stack] = []
        self._shared = _FrameIds()
        self._private: dict[Image, _FrameIds] = {}
        self._frame_count = 0
        self.rooted_at_null: set[Image] = set()
        """Their generated code always keeps a frame pointer, so a null one marks a root."""

    def add(self, stack: Stack) -> None:
        self._new.append(stack)

    def flush(self) -> None:
        if not self._new:
            return
        keys, endings, chunks, images = zip(*map(self._rooted, self._new), strict=True)
        self._new = []
        words = np.frombuffer(b"".join(chunks), np.uint64)
        depths = np.fromiter(map(len, chunks), np.uint32, len(chunks)) // np.uint32(8)
        complete = np.array(endings) == UnwindStatus.COMPLETE
        words, depths, interpreters = interleave(words, depths, complete)
        ids = np.empty(len(words), np.uint32)
        private = (words < 1 << frame_format().ADDRESS_BITS) | is_interpreted(words)
        ids[~private] = self._intern(words[~private], interpreters[~private], None)
        if private.any():
            owners = np.repeat([image.id for image in images], depths)
            for image in set(images):
                if (own := private & (owners == image.id)).any():
                    ids[own] = self._intern(words[own], interpreters[own], image)
        stacks = Stacks(np.array(keys, np.uint64), np.array(endings, np.uint8), depths, ids)
        self._sink.emit(stacks)

    def forget_image(self, image: Image) -> None:
        self._private.pop(image, None)
        self.rooted_at_null.discard(image)

    def forget_module(self, module: int) -> None:
        self._shared.remove(module_word(module), module_word(module + 1))

    def _rooted(self, stack: Stack) -> Stack:
        if stack.ending != self._null_ending:
            return stack
        is_root = stack.image in self.rooted_at_null
        return stack._replace(
            ending=UnwindStatus.COMPLETE if is_root else UnwindStatus.BAD_FRAME_POINTER
        )

    def _intern(self, words: U64, interpreters: U32, image: Image | None) -> U32:
        """The words of code outside any file mean something in their own image alone."""
        known = self._private.setdefault(image, _FrameIds()) if image else self._shared
        distinct, firsts, inverse = np.unique(words, return_index=True, return_inverse=True)
        ids = known.find(distinct)
        if (new := ids == 0).any():
            first, self._frame_count = self._frame_count + 1, self._frame_count + int(new.sum())
            ids[new] = np.arange(first, self._frame_count + 1)
            known.insert(distinct[new], ids[new])
            self._announce(distinct[new], ids[new], interpreters[firsts[new]], image)
        return ids[inverse]

    def _announce(self, words: U64, ids: U32, interpreters: U32, image: Image | None) -> None:
        modules, addresses = np.divmod(words, np.uint64(module_word(1)))
        modules = modules.astype(np.uint32)
        if image:
            addresses = words % frame_format().INTERPRETED
            for interpreter in np.unique(interpreters).tolist():
                own = interpreters == interpreter
                modules[own] = self._modules.interpreted(
                    image, interpreter, ids[own], addresses[own]
                )
        elif (kernel := words >= frame_format().KERNEL).any():
            modules[kernel], addresses[kernel] = self._modules.in_kernel(words[kernel])
        frames = Frames(ids, modules, addresses)
        self._modules.expect(frames)
        self._sink.emit(frames)


class _FrameIds:
    """A sorted map from frame words to ids, at 12 bytes an entry."""

    def __init__(self) -> None:
        self._words = np.array([2**64 - 1], np.uint64)
        self._ids = np.zeros(1, np.uint32)

    def find(self, words: U64) -> U32:
        """0 for a word that is not there."""
        at = np.searchsorted(self._words, words)
        found: U32 = np.where(self._words[at] == words, self._ids[at], np.uint32(0))
        return found

    def insert(self, sorted_words: U64, ids: U32) -> None:
        at = np.searchsorted(self._words, sorted_words)
        self._words = np.insert(self._words, at, sorted_words)
        self._ids = np.insert(self._ids, at, ids)

    def remove(self, first: int, end: int) -> None:
        span = slice(*np.searchsorted(self._words, np.array([first, end], np.uint64)))
        self._words, self._ids = np.delete(self._words, span), np.delete(self._ids, span)
