"""pprof's gzipped protocol buffer, with addresses, lines, inlining, mappings and labels."""

import gzip
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from ebpfprof.analysis.heap.usage import provenance
from ebpfprof.arrays import I64
from ebpfprof.formats import Format
from ebpfprof.formats._pprof_messages import Profile
from ebpfprof.recording import query
from ebpfprof.recording.chunks import EventRows
from ebpfprof.recording.labels import (
    Label,
    folds_interpreter,
    frames_of_kind,
    label_frames,
    root_label,
)
from ebpfprof.recording.model import ModuleKind
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.schema import SECOND
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.tree import batches, unroll
from ebpfprof.recording.vectors import distinct
from ebpfprof.text import printable

_MAX_INT64 = (1 << 63) - 1


class _Encoder:
    """Concatenated messages merge into one, so the profile is written in parts of bounded size.

    A location's id is its frame's id; those of `[truncated]` and its like come after them all.
    """

    def __init__(self, recording: Recording, selection: Selection) -> None:
        self._recording = recording
        self._selection = selection
        self._strings = {"": 0}
        self._functions: dict[tuple[int, int], int] = {}
        self._marks: dict[Label, int] = {}
        self._thread_labels: dict[int, Any] = {}
        self._used = np.zeros(len(recording.frames.module), np.bool_)

    def parts(self) -> Iterator[Any]:
        rows = query.totals(self._recording, self._selection)
        folds = folds_interpreter(self._recording, self._selection, rows.stacks)
        interpreter = frames_of_kind(self._recording, ModuleKind.INTERPRETER)
        stacks = self._recording.stacks
        depths = stacks.depth[rows.stacks].astype(np.int64)
        for batch in batches(depths):
            lengths = depths[batch]
            frames = stacks.frame[unroll(stacks.parent, rows.stacks[batch], lengths)]
            shown = ~(interpreter[frames] & folds[batch].repeat(lengths))
            ends = np.append(0, shown.cumsum())[lengths.cumsum()]
            self._used[frames[shown]] = True
            yield self._samples(rows.take(batch), frames[shown].tolist(), ends.tolist())
        yield self._tables()

    def _samples(self, rows: EventRows, frames: list[int], ends: list[int]) -> Any:
        part, start = Profile(), 0
        roots = self._recording.stacks.root[rows.stacks].tolist()
        for thread, weight, root, end in zip(
            rows.threads.tolist(), rows.weights.tolist(), roots, ends, strict=True
        ):
            locations = frames[start:end][::-1]
            start = end
            if mark := root_label(root) or (None if locations else self._process(thread)):
                locations.append(self._marks.setdefault(mark, len(self._used) + len(self._marks)))
            sample = part.sample.add(location_id=locations, value=(weight,))
            sample.MergeFrom(self._labels(thread))
        return part

    def _process(self, thread: int) -> Label:
        return Label(self._recording.process_of(thread).name, kind="process")

    def _labels(self, thread_id: int) -> Any:
        if thread_id not in self._thread_labels:
            thread, process = (
                self._recording.thread(thread_id),
                self._recording.process_of(thread_id),
            )
            own = {
                "process": process.name,
                "pid": process.pid,
                "thread": thread.name,
                "tid": thread.tid,
            }
            sample = self._thread_labels[thread_id] = Profile().sample.add()
            for key, value in (process.labels | own).items():
                sample.label.add(key=self._string(key), str=self._string(str(value)))
        return self._thread_labels[thread_id]

    def _tables(self) -> Any:
        recording, selection, part = self._recording, self._selection, Profile()
        kind = selection.kind
        value_type = part.sample_type.add(
            type=self._string(kind.name), unit=self._string(kind.unit)
        )
        part.period_type.CopyFrom(value_type)
        hz = recording.run.settings.get("hz")
        timed = kind.name == "cpu" and isinstance(hz, int | float) and hz >= 1
        part.period = round(SECOND / hz) if timed and hz else 1
        start, end = recording.span(selection)
        part.time_nanos = min(max(recording.run.started_unix_ns + start, 0), _MAX_INT64)
        part.duration_nanos = end - start
        part.comment.extend(map(self._string, provenance(recording, kind.name)))

        self._locations(part, np.flatnonzero(self._used))
        for mark, location in self._marks.items():
            part.location.add(id=location).line.add(function_id=self._function(mark))
        for (name, file), function in self._functions.items():
            # Without a system name, pprof leaves the name as it is instead of shortening it.
            part.function.add(id=function, name=name, filename=file)
        part.string_table.extend(map(printable, self._strings))
        return part

    def _locations(self, part: Any, frames: I64) -> None:
        table = self._recording.frames
        named = label_frames(self._recording, frames, lines=True)
        lines = [(self._function(label), label.line or 0) for label in named.labels]
        indexes = named.indexes.tolist()
        mappings = self._mappings(part, frames)
        for frame, mapping, address, start, length in zip(
            frames.tolist(),
            mappings.tolist(),
            table.address[frames].tolist(),
            named.starts.tolist(),
            named.lengths.tolist(),
            strict=True,
        ):
            location = part.location.add(id=frame, mapping_id=mapping, address=address)
            for index in reversed(indexes[start : start + length]):
                function, line = lines[index]
                location.line.add(function_id=function, line=line)

    def _mappings(self, part: Any, frames: I64) -> I64:
        """Each frame's mapping id. Addresses are the file's own, so every mapping starts at 0."""
        table = self._recording.frames
        module_ids, places = distinct(table.module[frames].astype(np.int64))
        highest = np.zeros(len(module_ids), np.uint64)
        np.maximum.at(highest, places, table.address[frames])
        modules = [self._recording.module(module) for module in module_ids.tolist()]
        # pprof takes the first mapping for the main program.
        is_library = [".so" in m.name or not m.path.startswith("/") for m in modules]
        for place in np.argsort(is_library, kind="stable").tolist():
            module = modules[place]
            part.mapping.add(
                id=place + 1,
                memory_limit=min(int(highest[place]) + 1, (1 << 64) - 1),
                filename=self._string(module.path or module.name),
                build_id=self._string(module.build_id),
                # Or pprof would look for names again, in whatever file now has that path.
                has_functions=True,
                has_filenames=True,
                has_line_numbers=True,
                has_inline_frames=True,
            )
        return places + 1

    def _function(self, label: Label) -> int:
        key = self._string(label._replace(line=None).text), self._string(label.file or "")
        return self._functions.setdefault(key, len(self._functions) + 1)

    def _string(self, text: str) -> int:
        return self._strings.setdefault(text, len(self._strings))


def write(recording: Recording, selection: Selection, out: BinaryIO) -> None:
    with gzip.GzipFile(filename="", mode="wb", compresslevel=1, fileobj=out, mtime=0) as compressed:
        for part in _Encoder(recording, selection).parts():
            compressed.write(part.SerializeToString())


FORMAT = Format(extensions=(".pb.gz", ".pprof", ".pprof.gz", ".prof"), binary=True, write=write)
