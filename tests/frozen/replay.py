"""Takes a frozen process through the product: detection, drivers, tables, BPF and names.

Two things are stood in for. Memory comes from copies of pages. And the worker's jobs on a binary
are answered from what the worker said when the case was frozen.
"""

import contextlib
import os
import subprocess
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

import msgspec
import numpy as np

from ebpfprof.capture.context import Context
from ebpfprof.capture.kernel.bpf import Bpf
from ebpfprof.capture.process.binaries import Binary
from ebpfprof.capture.process.space import AddressSpace, Mapping
from ebpfprof.capture.settings import Settings
from ebpfprof.capture.sink import RecordSink
from ebpfprof.common.symbols import NameSource, Symbol
from ebpfprof.common.unwind_rules import RULE, UnwindTable
from ebpfprof.recording.model import Frames, Module, Names, Record, Stacks, UnwindStatus
from ebpfprof.worker.job import Failure, Job, reply_type
from ebpfprof.worker.jobs.symbolize import SymbolizeAddresses, Symbolized
from ebpfprof.worker.jobs.tables import BuildTable
from scripts import compile as compiling
from tests.frozen.case import Case, Row, Thread


class Stale(Exception):
    """The product now needs something that the case does not hold."""

    def __init__(self, what: str) -> None:
        super().__init__(f"The case lacks {what}. Freeze it again: see docs/frozen-stacks.md.")


class Frame(NamedTuple):
    module: str
    address: int
    symbols: list[Symbol]
    is_native: bool


class Walked(NamedTuple):
    frames: list[Frame]
    """Leaf first."""
    status: UnwindStatus


class FrozenProcess:
    """The memory and the binaries of a case."""

    def __init__(self, case: Case) -> None:
        self.case = case

    def page(self, address: int, size: int) -> bytes:
        if address not in self.case.pages:
            raise Stale(f"the page at {address:#x}")
        return self.case.pages[address][:size]

    def answer(self, job: Job[Any], file: str) -> Any:
        frozen, kind = self.case.files[file], type(job).__name__
        if isinstance(job, BuildTable):
            return _table(frozen.rows)
        if isinstance(job, SymbolizeAddresses):
            unknown = [Symbol("[not frozen]", named=False)]
            symbols = [frozen.symbols.get(at, unknown) for at in job.addresses.tolist()]
            return Symbolized(NameSource.SYMTAB, symbols)
        if kind not in frozen.replies:
            raise Stale(f"the reply to {kind} for {file}")
        success = get_args(reply_type(type(job)))[0]
        return msgspec.convert({"type": "Success", "result": frozen.replies[kind]}, success).result


def _table(rows: list[Row]) -> UnwindTable:
    rules = np.zeros(len(rows) + 1, RULE)
    for rule, row in zip(rules[1:], rows, strict=True):
        for member, value in row.rule.items():
            rule[member] = value
    pcs = np.array([row.address for row in rows] or [0], np.uint32)
    indexes = np.arange(1, len(rules), dtype=np.uint16) if rows else np.zeros(1, np.uint16)
    return UnwindTable(0, pcs, indexes, rules.tobytes())


class _Worker:
    """In place of the product's. A job that reads no file, such as naming code objects, is run."""

    backlog = 0

    def __init__(self, process: FrozenProcess) -> None:
        self.files: dict[int, str] = {}
        self.replies: deque[tuple[Callable[[Any], None], Any]] = deque()
        self._process = process

    def submit(
        self, job: Job[Any], files: Sequence[int], done: Callable[[Any], None], first: bool = False
    ) -> None:
        if not files:
            reply = job.run([])
        elif files[0] in self.files:
            reply = self._process.answer(job, self.files[files[0]])
        else:
            reply = Failure("it is not a file of the case")
        self.replies.append((done, reply))

    def cached(self, job: Job[Any], files: Sequence[int]) -> None:
        return None

    def drain(self, seconds: float) -> None:
        while self.replies:
            done, reply = self.replies.popleft()
            done(reply)


class _Sink(RecordSink):
    """Keeps what a recording would of modules, frames, names and stacks."""

    def __init__(self) -> None:
        super().__init__(lambda record: None)
        self.modules: dict[int, str] = {}
        self.places: dict[int, tuple[int, int]] = {}
        self.names: dict[int, list[Symbol]] = {}
        self.stacks: dict[int, tuple[list[int], UnwindStatus]] = {}

    def emit(self, record: Record) -> None:
        match record:
            case Module():
                self.modules[record.id] = record.name
            case Frames():
                pairs = zip(record.modules.tolist(), record.addresses.tolist(), strict=True)
                self.places.update(zip(record.ids.tolist(), pairs, strict=True))
            case Names():
                self.names.update(zip(record.frames.tolist(), record.symbols, strict=True))
            case Stacks():
                each = np.split(record.frames, record.depths.cumsum()[:-1])
                for key, frames, ending in zip(record.keys, each, record.endings, strict=True):
                    self.stacks[int(key)] = frames.tolist(), UnwindStatus(ending)


def compile_walk(folder: Path) -> str:
    """Returns the name to load walk.bpf.c by."""
    command = [*compiling.compiler("clang"), *compiling.BPF_FLAGS]
    compiling.compile_file(command, Path(__file__).with_name("walk.bpf.c"), folder / "walk.bpf.o")
    return str(folder / "walk")


class Replay:
    def __init__(self, process: FrozenProcess, bpf: Bpf, program: str, pid: int) -> None:
        """The process `pid` lends the case its identity."""
        self._process, self._pid = process, pid
        self._worker, self._sink = _Worker(process), _Sink()
        self.context = Context(Settings(), bpf, self._sink, self._worker)
        self.context.processes.follow(pid)
        self.image = self.context.images.current(pid)
        self.image.space = AddressSpace(self._mappings())
        self._settle()
        self._object = bpf.load(program)

    def walk(self, thread: Thread) -> Walked:
        """Walks as bpf/unwind/sleeper.h does: again and again, each time with one more page."""
        maps = self._object.maps
        state, pages = maps["copied_thread"], maps["copied_pages"]
        copy = np.zeros(1, state.value)[0]
        for name, value in thread.registers.items():
            copy["registers"][name] = value
        copy["thread_pointer"] = thread.thread_pointer
        copy["main_stack_top"] = thread.main_stack_top
        copy["has_user_stack"] = True
        for index in range(pages.entries):
            state.put(0, copy.tobytes())
            self._object.programs["walk_frozen_thread"].run(self._pid)
            if not (address := int(state.get(0)["missed"])):
                return self._stack(int(maps["frozen_key"].get(0)))
            data = self._process.page(address, pages.value["bytes"].itemsize)
            page = np.zeros(1, pages.value)[0]
            page["size"], page["bytes"][: len(data)] = len(data), np.frombuffer(data, np.uint8)
            pages.put(index, page.tobytes())
            copy["addresses"][index], copy["page_count"] = address, index + 1
        raise AssertionError(f"the walk reads more than {pages.entries} pages")

    def _mappings(self) -> Iterator[Mapping]:
        known, binaries = self.context.binaries, {}
        for name in self._process.case.files:
            binary = Binary(next(known.module_ids), name, os.memfd_create(name))
            binaries[name] = known.by_id[binary.id] = binary
            self._worker.files[binary.fd] = name
        for code in self._process.case.code:
            origin = code.start - code.offset if code.file else 0
            yield Mapping(code.start, code.end, origin, binaries.get(code.file))

    def _settle(self) -> None:
        context = self.context
        while True:
            for image in context.unwinder.poll():
                context.runtimes.image_changed(image)
            context.runtimes.poll()
            context.unwinder.flush(time.monotonic_ns(), last=True)
            if not (self._worker.replies or context.tables.loading):
                return

    def _stack(self, key: int) -> Walked:
        sink, frames = self._sink, []
        if key not in sink.stacks:
            self._settle()
        ids, status = sink.stacks[key]
        for frame in ids:
            module, address = sink.places[frame]
            is_native = module in self.context.binaries.by_id
            frames.append(
                Frame(sink.modules[module], address, sink.names.get(frame, []), is_native)
            )
        return Walked(frames, status)


@contextlib.contextmanager
def replaying(process: FrozenProcess, program: str) -> Iterator[Replay]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(["cat"], **pipes) as idle, contextlib.closing(Bpf()) as bpf:
        idle.stdin.write(b"\n")
        idle.stdout.readline()  # It will map nothing more.
        replay = Replay(process, bpf, program, idle.pid)
        try:
            yield replay
        finally:
            replay.context.close()
            replay.context.binaries.release_except(set())
