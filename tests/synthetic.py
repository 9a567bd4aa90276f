"""Recordings made from plain lists, for tests that need no profiler."""

import io
from collections import defaultdict
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import msgspec
import numpy as np

from ebpfprof.cli.main import exit_status
from ebpfprof.common.symbols import NameSource, Symbol
from ebpfprof.output import formats
from ebpfprof.recording import model
from ebpfprof.recording.model import ModuleKind, Unmeasured, UnwindStatus
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.writer import Writer

SECOND = 1_000_000_000

HOSTILE_NAMES = [
    "semi;colon",
    "quo\"te's & <b>",
    "new\nline 7",
    "\x1b[2J\x1b]0;owned\x07\x9b31m",
    "</script><script>window.owned=1</script>",
    "]]><!--\x00\ufffe",
    "[bold red]\u202eright\u2028to left",
]


class Frame(NamedTuple):
    function: str | None
    """None for a frame that never gets names."""
    module: str = "app"
    kind: ModuleKind = ModuleKind.NATIVE
    file: str | None = None
    line: int | None = None
    inlined: tuple = ()
    """Symbols, outermost first."""
    address: int | None = None
    named: bool = True


class Sample(NamedTuple):
    stack: object
    """`"main;work"`, a list of names and Frames (root first), or an Unmeasured."""
    weight: int = 10_000_000
    time: float = 0.0
    process: str = "app"
    pid: int = 100
    tid: int | None = None
    thread: str | None = None
    profile: str = "cpu"
    ending: UnwindStatus = UnwindStatus.COMPLETE


def _frame(frame):
    if isinstance(frame, Frame):
        return frame._replace(inlined=tuple(frame.inlined))
    if frame.endswith("_[k]"):
        return Frame(frame.removesuffix("_[k]"), "kernel", ModuleKind.KERNEL)
    return Frame(frame)


class _Describer:
    """Hands out ids, and a record for each thing that is new."""

    def __init__(self, sources):
        self.sources = sources
        self.ids = defaultdict(dict)
        self.new = []

    def _id(self, kind, key, describe):
        ids = self.ids[kind]
        if key not in ids:
            ids[key] = len(ids) + 1
            self.new += describe(ids[key])
        return ids[key]

    def thread(self, sample):
        name, pid = sample.process, sample.pid
        process = self._id("process", (pid, name), lambda id: [model.Process(id, pid, name, 0)])
        thread = (process, sample.tid or pid, sample.thread or name)
        return self._id("thread", thread, lambda id: [model.Thread(id, *thread)])

    def frame(self, frame):
        name = frame.module
        module = self._id(
            "module",
            name,
            lambda id: [model.Module(id, frame.kind, name, f"/synthetic/{name}", f"{id:040x}")],
        )

        def describe(id):
            ids = np.array([id], np.uint32)
            address = np.array([frame.address or 0x1000 + 16 * id], np.uint64)
            yield model.Frames(ids, np.array([module], np.uint32), address)
            if frame.function is not None:
                symbol = Symbol(frame.function, frame.file, frame.line, frame.named)
                source = self.sources.get(name, NameSource.DEBUG_INFO)
                yield model.Names(module, source, ids, [[symbol, *frame.inlined]])

        return self._id("frame", frame, describe)

    def stack(self, sample):
        stack = sample.stack
        if isinstance(stack, Unmeasured):
            return stack.value
        names = stack.split(";") if isinstance(stack, str) else stack
        frames = tuple(self.frame(_frame(name)) for name in reversed(names))

        def describe(id):
            yield model.Stacks(
                np.array([id + 100], np.uint64),
                np.array([sample.ending], np.uint8),
                np.array([len(frames)], np.uint32),
                np.array(frames, np.uint32),
            )

        return 100 + self._id("stack", (sample.ending, frames), describe)


def records(
    samples, *, command="attach", duration=None, extra=(), finished=True, profiles=(), sources=None
):
    """A whole run. Samples go in the order given, with a Progress whenever a new second begins."""
    samples = [Sample(*sample) for sample in samples]
    names = list(dict.fromkeys(["cpu", *profiles, *(sample.profile for sample in samples)]))
    host = {"hostname": "synthetic", "kernel": "6.1.0", "cpus": 2, "ebpfprof": "0"}
    yield model.Run(1_700_000_000 * SECOND, command, names, {"hz": 100}, host)
    describer, now, waiting = _Describer(sources or {}), 0, defaultdict(list)

    def flush():
        yield from describer.new
        describer.new = []
        for profile, rows in waiting.items():
            columns = zip(*rows, strict=True)
            types = (np.int64, np.uint32, np.uint64, np.int64)
            yield model.Events(profile, *map(np.array, columns, types))
        waiting.clear()

    for sample in samples:
        if int(sample.time) > now:
            now = int(sample.time)
            yield from flush()
            yield model.Progress(now * SECOND)
        row = (round(sample.time * SECOND), describer.thread(sample), describer.stack(sample))
        waiting[sample.profile].append((*row, sample.weight))
    yield from flush()
    yield from extra
    yield model.Progress(round((duration or now + 1) * SECOND), finished)


def raw_fact(kind, key, document):
    """For a fact that no declared type would give."""
    return model.FactRecord(kind, key, msgspec.json.encode(document))


def write(path, samples, **options):
    """Store `records(samples, **options)` and give the path."""
    writer = Writer(path)
    for record in records(samples, **options):
        writer.write(record)
    writer.close()
    return path


def export(path, format_name, **selection):
    out = io.BytesIO()
    with Recording.open(path) as recording:
        formats.load(format_name)(recording, Selection(**selection), out)
    return out.getvalue()


def folded(path, **selection):
    """The folded export as a dictionary from stack to weight."""
    lines = export(path, "folded", **selection).decode().splitlines()
    stacks = {stack: int(weight) for stack, weight in (line.rsplit(" ", 1) for line in lines)}
    assert len(stacks) == len(lines), "a stack is listed twice"
    return stacks


def ebpfprof(*arguments):
    """The status, stdout and stderr of a command that reads recordings, run in this process."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with redirect_stdout(out), redirect_stderr(err):
        try:
            status = exit_status([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
    return status, out.buffer.getvalue().decode(), err.buffer.getvalue().decode()
