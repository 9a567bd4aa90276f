"""What the frames of a recording are called in a view."""

from typing import NamedTuple

import msgspec
import numpy as np

from ebpfprof.common.arrays import I64, Bools, ranges
from ebpfprof.recording.array_ops import distinct
from ebpfprof.recording.model import ModuleKind, Unmeasured
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.schema import UNMEASURED_ROOT
from ebpfprof.recording.selection import Selection


class Label(NamedTuple):
    function: str
    module: str = ""
    kind: str = "native"
    """A `ModuleKind`, or `root`, `process` or `unmeasured`."""
    file: str | None = None
    line: int | None = None
    named: bool = True

    @property
    def text(self) -> str:
        """The frame as exports show it."""
        place = f" ({self.file or '?'}:{self.line})" if self.line else ""
        return f"{self.function}{place}{'_[k]' if self.kind == 'kernel' else ''}"

    @property
    def location(self) -> str:
        """The frame as the report shows it, such as `check_auth svc.c:14`."""
        if self.file and self.line:
            return f"{self.function} {self.file.rpartition('/')[2]}:{self.line}"
        return self.function

    @property
    def source(self) -> tuple[str, str | None, int | None]:
        """The fields of a `Source`."""
        return self.function, self.file, self.line

    @property
    def is_code(self) -> bool:
        return self.kind not in ("root", "process", "unmeasured")


class Source(msgspec.Struct):
    """A line of code, as every JSON document spells it."""

    function: str | None = None
    file: str | None = None
    line: int | None = None


ALL = Label("all", kind="root")
TRUNCATED = Label("[truncated]", kind="unmeasured")
_UNMEASURED = {
    UNMEASURED_ROOT + key: Label(f"[{key.name.lower()}]", kind="unmeasured") for key in Unmeasured
}


def root_label(root: int) -> Label | None:
    """What stands between the process and the frames of a stack with this root."""
    return _UNMEASURED.get(root, TRUNCATED) if root else None


class FrameLabels(NamedTuple):
    """Some frames, each with a label for its function and one for each function inlined into it."""

    labels: list[Label]
    """Equal labels may come more than once."""
    starts: I64
    lengths: I64
    """For each frame, its stretch of `indexes`, outermost first."""
    indexes: I64
    symbols: I64
    """For each of `indexes`, its row in the symbol columns."""


def label_frames(recording: Recording, frames: I64, *, lines: bool) -> FrameLabels:
    """Runs Python once per distinct function (or line), not per frame."""
    table = recording.frames
    lengths = np.maximum(table.symbol_count[frames], 1).astype(np.int64)
    symbols = ranges(table.first_symbol[frames].astype(np.int64), lengths)
    owners = frames.repeat(lengths)

    functions = np.where(symbols == 0, len(table.strings) + owners, table.function[symbols])
    _, indexes = distinct(table.module[owners].astype(np.int64) << 32 | functions)
    for column in (table.file, table.line) if lines else (table.file,):
        if (values := column[symbols]).any():
            _, indexes = distinct(indexes << 32 | values)
    example = np.zeros(indexes.max(initial=-1) + 1, np.int64)
    example[indexes] = np.arange(len(indexes))
    examples, owners = symbols[example], owners[example]

    module_ids = table.module[owners].tolist()
    modules = {m: (recording.module(m).name, recording.module(m).kind.value) for m in {*module_ids}}
    strings = table.strings
    labels = [
        Label(
            strings[function] or f"{modules[module][0]}+{address:#x}",
            *modules[module],
            strings[file] or None,
            line if lines and line else None,
            named,
        )
        for module, address, function, file, line, named in zip(
            module_ids,
            table.address[owners].tolist(),
            table.function[examples].tolist(),
            table.file[examples].tolist(),
            table.line[examples].tolist(),
            table.named[examples].tolist(),
            strict=True,
        )
    ]
    return FrameLabels(labels, lengths.cumsum() - lengths, lengths, indexes, symbols)


def frames_of_kind(recording: Recording, kind: ModuleKind) -> Bools:
    ids = [module.id for module, _ in recording.modules() if module.kind == kind]
    return np.isin(recording.frames.module, ids)


def folds_interpreter(recording: Recording, selection: Selection, stacks: I64) -> Bools:
    """For each stack, whether it has managed frames that can stand in for the interpreter's own."""
    kinds = {module.kind for module, _ in recording.modules()}
    if selection.interpreter_frames or ModuleKind.INTERPRETER not in kinds:
        return np.zeros(len(stacks), np.bool_)
    table = recording.frames
    managed = frames_of_kind(recording, ModuleKind.MANAGED) & table.named[table.first_symbol]
    return recording.stacks.contain(managed)[stacks]
