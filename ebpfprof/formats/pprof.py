"""pprof's gzipped protocol buffer, with addresses, lines, inlining, mappings and labels."""

import functools
import gzip
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ebpfprof.analysis.heap.usage import provenance
from ebpfprof.arrays import I64, U64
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
from ebpfprof.recording.schema import MAX_ID, SECOND
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.tree import batches, unroll
from ebpfprof.recording.vectors import distinct
from ebpfprof.text import printable

_MAX_INT64 = (1 << 63) - 1


class Header(NamedTuple):
    sample_type: tuple[str, str]
    period_type: tuple[str, str]
    """Each is a name and a unit."""
    unix_ns: int
    duration_ns: int
    """0 for the state at one moment. Parca adds up the profiles that have a duration."""

    @classmethod
    def of(cls, recording: Recording, selection: Selection, *, snapshot: bool = False) -> "Header":
        kind, (start, end) = selection.kind, recording.span(selection)
        value_type, origin = (kind.name, kind.unit), recording.run.started_unix_ns
        if snapshot or kind.level:
            return cls(value_type, value_type, origin + end, 0)
        return cls(value_type, value_type, origin + start, recording.recorded_in(selection))


def thread_labels(recording: Recording, thread_id: int) -> dict[str, str]:
    thread, process = recording.thread(thread_id), recording.process_of(thread_id)
    return process.labels | {
        "process": process.name,
        "pid": str(process.pid),
        "thread": thread.name,
        "tid": str(thread.tid),
    }


class Encoder:
    """Concatenated messages merge into one, so the profile is written in parts of bounded size.

    Locations, mappings and functions are listed in the order of their ids, which count from 1:
    Parca refuses anything else.
    """

    def __init__(
        self,
        recording: Recording,
        selection: Selection,
        header: Header,
        labels_of: Callable[[Recording, int], Mapping[str, str]] = thread_labels,
        *,
        unique_addresses: bool = False,
    ) -> None:
        """`unique_addresses` makes them up, for a reader that tells locations apart by them."""
        self._recording, self._selection, self._header = recording, selection, header
        self._labels_of, self._unique_addresses = labels_of, unique_addresses
        self._strings = {"": 0}
        self._functions: dict[tuple[int, int, int], int] = {}
        self._thread_labels: dict[int, Any] = {}
        self._location_count = 0
        self._location_of_frame = np.zeros(len(recording.frames.module), np.int64)
        self._marks: dict[Label, int] = {}
        """The locations of `[truncated]` and its like."""

    def parts(self, rows: EventRows) -> Iterator[bytes]:
        folds = folds_interpreter(self._recording, self._selection, rows.stacks)
        interpreter = frames_of_kind(self._recording, ModuleKind.INTERPRETER)
        stacks = self._recording.stacks
        depths = stacks.depth[rows.stacks].astype(np.int64)
        for batch in batches(depths):
            lengths = depths[batch]
            frames = stacks.frame[unroll(stacks.parent, rows.stacks[batch], lengths)]
            shown = ~(interpreter[frames] & folds[batch].repeat(lengths))
            ends = np.append(0, shown.cumsum())[lengths.cumsum()]
            locations = self._locate(frames[shown].astype(np.int64)).tolist()
            yield self._samples(rows.take(batch), locations, ends.tolist()).SerializeToString()
        yield self._tables().SerializeToString()

    def _locate(self, frames: I64) -> I64:
        new, _ = distinct(frames[self._location_of_frame[frames] == 0])
        self._location_of_frame[new] = self._location_count + 1 + np.arange(len(new))
        self._location_count += len(new)
        return self._location_of_frame[frames]

    def _samples(self, rows: EventRows, all_locations: list[int], ends: list[int]) -> Any:
        part, start = Profile(), 0
        roots = self._recording.stacks.root[rows.stacks].tolist()
        for thread, weight, root, end in zip(
            rows.threads.tolist(), rows.weights.tolist(), roots, ends, strict=True
        ):
            locations = all_locations[start:end][::-1]
            start = end
            if mark := root_label(root) or (None if locations else self._process(thread)):
                locations.append(self._locate_mark(mark))
            sample = part.sample.add(location_id=locations, value=(weight,))
            sample.MergeFrom(self._labels(thread))
        return part

    def _locate_mark(self, mark: Label) -> int:
        if mark not in self._marks:
            self._location_count += 1
            self._marks[mark] = self._location_count
        return self._marks[mark]

    def _process(self, thread: int) -> Label:
        return Label(self._recording.process_of(thread).name, kind="process")

    def _labels(self, thread: int) -> Any:
        if thread not in self._thread_labels:
            sample = self._thread_labels[thread] = Profile().sample.add()
            for key, value in self._labels_of(self._recording, thread).items():
                sample.label.add(key=self._string(key), str=self._string(value))
        return self._thread_labels[thread]

    def _tables(self) -> Any:
        recording, header, part = self._recording, self._header, Profile()
        for field, (name, unit) in (
            (part.sample_type.add(), header.sample_type),
            (part.period_type, header.period_type),
        ):
            field.type, field.unit = self._string(name), self._string(unit)
        hz = recording.run.settings.get("hz")
        timed = self._selection.profile == "cpu" and isinstance(hz, int | float) and hz >= 1
        part.period = round(SECOND / hz) if timed and hz else 1
        part.time_nanos = min(max(header.unix_ns, 0), _MAX_INT64)
        part.duration_nanos = header.duration_ns
        part.comment.extend(map(self._string, provenance(recording, self._selection.profile)))

        locations = [part.location.add(id=n + 1) for n in range(self._location_count)]
        self._describe_frames(part, locations)
        for mark, location_id in self._marks.items():
            location = locations[location_id - 1]
            location.line.add(function_id=self._function(mark))
            if self._unique_addresses:
                location.address = MAX_ID + zlib.crc32(printable(mark.function).encode())
        for (text, file, start_line), function in self._functions.items():
            # Without a system name, pprof leaves the name as it is instead of shortening it.
            part.function.add(id=function, name=text, filename=file, start_line=start_line)
        part.string_table.extend(map(printable, self._strings))
        return part

    def _describe_frames(self, part: Any, locations: list[Any]) -> None:
        table, frames = self._recording.frames, np.flatnonzero(self._location_of_frame)
        lines, lengths = self._lines(frames)
        addresses = frames if self._unique_addresses else table.address[frames]
        end = 0
        for location_id, mapping, address, length in zip(
            self._location_of_frame[frames].tolist(),
            self._mappings(part, frames, addresses.astype(np.uint64)).tolist(),
            addresses.tolist(),
            lengths.tolist(),
            strict=True,
        ):
            location = locations[location_id - 1]
            location.mapping_id, location.address = mapping, address
            end += length
            for function, line in reversed(lines[end - length : end]):
                location.line.add(function_id=function, line=line)

    def _lines(self, frames: I64) -> tuple[list[tuple[int, int]], I64]:
        """A function's id and a line for each symbol of the frames, and how many each frame has."""
        table = self._recording.frames
        named = label_frames(self._recording, frames, lines=True)

        @functools.cache
        def line_of(index: int, start_line: int, full_name: int) -> tuple[int, int]:
            label = named.labels[index]
            label = label._replace(function=table.strings[full_name] or label.function)
            return self._function(label, start_line), label.line or 0

        columns = named.indexes, table.start_line[named.symbols], table.full_name[named.symbols]
        return list(map(line_of, *(column.tolist() for column in columns))), named.lengths

    def _mappings(self, part: Any, frames: I64, addresses: U64) -> I64:
        """Each frame's mapping id. Addresses are the file's own, so every mapping starts at 0."""
        module_ids, places = distinct(self._recording.frames.module[frames].astype(np.int64))
        highest = np.zeros(len(module_ids), np.uint64)
        np.maximum.at(highest, places, addresses)
        modules = [self._recording.module(module) for module in module_ids.tolist()]
        # pprof takes the first mapping for the main program.
        is_library = [".so" in m.name or not m.path.startswith("/") for m in modules]
        ids = np.zeros(len(modules), np.int64)
        for mapping, place in enumerate(np.argsort(is_library, kind="stable").tolist(), 1):
            module, ids[place] = modules[place], mapping
            part.mapping.add(
                id=mapping,
                memory_limit=min(int(highest[place]) + 1, (1 << 64) - 1),
                filename=self._string(module.path or module.name),
                build_id=self._string(module.build_id),
                # Or pprof would look for names again, in whatever file now has that path.
                has_functions=True,
                has_filenames=True,
                has_line_numbers=True,
                has_inline_frames=True,
            )
        return ids[places]

    def _function(self, label: Label, start_line: int = 0) -> int:
        name, file = self._string(label._replace(line=None).text), self._string(label.file or "")
        return self._functions.setdefault((name, file, start_line), len(self._functions) + 1)

    def _string(self, text: str) -> int:
        return self._strings.setdefault(text, len(self._strings))


def compress(parts: Iterable[bytes], out: BinaryIO) -> None:
    with gzip.GzipFile(filename="", mode="wb", compresslevel=1, fileobj=out, mtime=0) as compressed:
        compressed.writelines(parts)


def write(recording: Recording, selection: Selection, out: BinaryIO) -> None:
    encoder = Encoder(recording, selection, Header.of(recording, selection))
    compress(encoder.parts(query.totals(recording, selection)), out)


FORMAT = Format(extensions=(".pb.gz", ".pprof", ".pprof.gz", ".prof"), binary=True, write=write)
