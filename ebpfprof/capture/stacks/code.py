"""Names interpreted frames from the code objects that the kernel sends on first sight of each."""

from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np

from ebpfprof.capture.kernel.bpf import BpfObject
from ebpfprof.capture.process.images import Image
from ebpfprof.capture.sink import RecordSink
from ebpfprof.capture.stacks.words import frame_format
from ebpfprof.common.arrays import U32, U64
from ebpfprof.common.symbols import NameSource, Symbol
from ebpfprof.recording.model import Names
from ebpfprof.worker.client import Worker
from ebpfprof.worker.job import Failure
from ebpfprof.worker.jobs.code import CodeObject, SymbolizeCode

MAX_KEPT_BYTES = 8 << 20
_BYTES_PER_RECORD = 120
_MAX_WAITING_CODES = 20_000

_Key = tuple[Image, int]


class Language(NamedTuple):
    module: int
    runtime: str
    series: str


class CodeBook:
    """Keeps two generations of code. The kernel sends again what is still in use."""

    def __init__(self, core: BpfObject, sink: RecordSink, worker: Worker) -> None:
        self._sink, self._worker, self._sent = sink, worker, core.maps["sent_stacks"]
        self._header = core.types.unpacker(
            "code_part", "key", "first_line", "offset", "kind", "width"
        )
        self._data_offset = core.types.offset("code_part", "words")
        self._kinds = {number: name for name, number in core.types.enum("code_part_kind").items()}
        self._codes: dict[_Key, CodeObject] = {}
        self._older: dict[_Key, CodeObject] = {}
        self._kept_bytes = 0
        self._arriving: dict[_Key, CodeObject] = {}
        self._waiting: dict[_Key, tuple[Language, list[tuple[int, int]]]] = {}
        self._ready: dict[_Key, None] = {}
        self.naming: list[int] = []
        """The module of each job that is under way."""

    def receive(self, image: Image, record: bytes) -> None:
        key, first_line, offset, number, width = self._header.unpack_from(record)
        kind, data = self._kinds[number], record[self._data_offset :]
        which = image, key >> frame_format().CODE_SHIFT
        if which in self._codes:
            return
        code = self._arriving.setdefault(which, CodeObject(first_line))
        self._kept_bytes += len(data) + _BYTES_PER_RECORD
        # Two threads may send the same code at once, so a chunk may come twice.
        if kind == "PART_LINES" and offset == len(code.lines):
            code.lines += data
        elif kind == "PART_LINE_INDEX" and offset == len(code.line_index):
            code.line_index += data
        elif kind == "PART_FILE":
            code.file = data, width
        elif kind == "PART_NAME":
            code.name = data, width
            self._codes[which] = self._arriving.pop(which)
            if which in self._waiting:
                self._ready[which] = None

    def expect(self, image: Image, language: Language, ids: U32, places: U64) -> None:
        """A place is the code and the position, as in the word of an interpreted frame."""
        for frame, place in zip(ids.tolist(), places.tolist(), strict=True):
            code, position = divmod(place, 1 << frame_format().POSITION_BITS)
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
        for (module, runtime, series), batch in batches.items():
            ids = np.array([frame for _, frames in batch for frame, _ in frames], np.uint32)
            wanted = [
                (code, [None if at == frame_format().UNKNOWN_POSITION else at for _, at in frames])
                for code, frames in batch
            ]
            self.naming.append(module)
            job = SymbolizeCode(runtime, series, wanted)
            self._worker.submit(job, [], partial(self._named, module, ids))
        if self._kept_bytes > MAX_KEPT_BYTES:
            self._older, self._codes, self._arriving, self._kept_bytes = self._codes, {}, {}, 0
            self._sent.view().fill(0)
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
