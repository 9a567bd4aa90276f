"""Names interpreted frames from the code objects that the kernel sends on first sight of each."""

import struct
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ebpfprof.capture.process.images import Image
from ebpfprof.capture.sink import RecordSink
from ebpfprof.capture.stacks.interpreted import (
    FIRST_INTERPRETED_WORD,
    POSITION_BITS,
    UNKNOWN_POSITION,
)
from ebpfprof.common.arrays import U32, U64
from ebpfprof.common.symbols import NameSource, Symbol
from ebpfprof.recording.model import Names
from ebpfprof.worker.client import Worker
from ebpfprof.worker.job import Failure, Job
from ebpfprof.worker.jobs.code import CodeObject

NOT_A_STACK = 0xFF
MAX_KEPT_BYTES = 8 << 20
_CODE_SHIFT = 21
_PART = struct.Struct("<iIBB6x")  # struct code_part: first_line, offset, kind, width
_LINES, _LINE_INDEX, _FILE, _NAME = range(4)
_BYTES_PER_RECORD = 120
_MAX_WAITING_CODES = 20_000

_Key = tuple[Image, int]


class Language(NamedTuple):
    module: int
    job: Callable[[list[tuple[CodeObject, list[int | None]]]], Job[list[list[Symbol]]]]
    """Names positions in its code."""


class CodeBook:
    """Keeps two generations of code. The kernel sends again what is still in use."""

    def __init__(self, sink: RecordSink, worker: Worker, resend: Callable[[], None]) -> None:
        self._sink, self._worker, self._resend = sink, worker, resend
        self._codes: dict[_Key, CodeObject] = {}
        self._older: dict[_Key, CodeObject] = {}
        self._kept_bytes = 0
        self._arriving: dict[_Key, CodeObject] = {}
        self._waiting: dict[_Key, tuple[Language, list[tuple[int, int]]]] = {}
        self._ready: dict[_Key, None] = {}
        self.naming: list[int] = []
        """The module of each job that is under way."""

    def receive(self, image: Image, key: int, record: bytes) -> None:
        first_line, offset, kind, width = _PART.unpack_from(record)
        data, which = record[_PART.size :], (image, key >> _CODE_SHIFT)
        if which in self._codes:
            return
        code = self._arriving.setdefault(which, CodeObject(first_line))
        self._kept_bytes += len(data) + _BYTES_PER_RECORD
        # Two threads may send the same code at once, so a chunk may come twice.
        if kind == _LINES and offset == len(code.lines):
            code.lines += data
        elif kind == _LINE_INDEX and offset == len(code.line_index):
            code.line_index += data
        elif kind == _FILE:
            code.file = data, width
        elif kind == _NAME:
            code.name = data, width
            self._codes[which] = self._arriving.pop(which)
            if which in self._waiting:
                self._ready[which] = None

    def expect(self, image: Image, language: Language, ids: U32, words: U64) -> None:
        for frame, word in zip(ids.tolist(), words.tolist(), strict=True):
            code, position = divmod(word - FIRST_INTERPRETED_WORD, 1 << POSITION_BITS)
            which = image, code
            self._waiting.setdefault(which, (language, []))[1].append((frame, position))
            if which in self._codes or which in self._older:
                self._ready[which] = None

    def ask_for_names(self) -> None:
        batches = defaultdict(list)
        for which in self._ready:
            language, frames = self._waiting.pop(which)
            batches[language].append((self._codes.get(which) or self._older[which], frames))
        self._ready.clear()
        for (module, job), batch in batches.items():
            ids = np.array([frame for _, frames in batch for frame, _ in frames], np.uint32)
            wanted = [
                (code, [None if at == UNKNOWN_POSITION else at for _, at in frames])
                for code, frames in batch
            ]
            self.naming.append(module)
            self._worker.submit(job(wanted), [], partial(self._named, module, ids))
        if self._kept_bytes > MAX_KEPT_BYTES:
            self._older, self._codes, self._arriving, self._kept_bytes = self._codes, {}, {}, 0
            self._resend()
        while len(self._waiting) > _MAX_WAITING_CODES:
            del self._waiting[next(iter(self._waiting))]

    def _named(self, module: int, ids: U32, reply: list[list[Symbol]] | Failure) -> None:
        self.naming.remove(module)
        if isinstance(reply, Failure):
            self._sink.notice(
                "names.code", f"Some interpreted frames have no names: {reply.reason}."
            )
        elif len(reply) == len(ids):
            self._sink.emit(Names(module, NameSource.DEBUG_INFO, ids, reply))
