"""pprof's gzipped protocol buffer, with addresses, lines, inlining, mappings and labels."""

import functools
import gzip
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import BinaryIO, NamedTuple, Self

import numpy as np

from ebpfprof.analysis.heap.usage import provenance
from ebpfprof.common.arrays import I64, U32, U64, Bools, batches
from ebpfprof.common.runtimes import any_runtime
from ebpfprof.common.text import printable
from ebpfprof.common.units import SECOND
from ebpfprof.output.formats._pprof_pb2 import Profile, Sample
from ebpfprof.recording import query
from ebpfprof.recording.array_ops import distinct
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
from ebpfprof.recording.schema import MAX_ID
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.tree import unroll

_MAX_INT64 = (1 << 63) - 1
_GENERATED_FILE = any_runtime(lambda each: each.frames.generated_files)

LabelsOf = Callable[[Recording, int], Mapping[str, str]]


class ProfileHeader(NamedTuple):
    sample_type: tuple[str, str]
    period_type: tuple[str, str]
    """Each is a name and a unit."""
    unix_ns: int
    duration_ns: int
    """0 for the state at one moment. Parca adds up the profiles that have a duration."""

    @classmethod
    def of(cls, recording: Recording, selection: Selection, *, snapshot: bool = False) -> Self:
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
    """Writes a profile in parts of bounded size, since concatenated protobuf messages merge.

    Locations, mappings and functions are listed in the order of their ids, which count from 1:
    Parca refuses anything else.
    """

    def __init__(
        self,
        recording: Recording,
        selection: Selection,
        header: ProfileHeader,
        labels_of: LabelsOf = thread_labels,
        *,
        unique_addresses: bool = False,
    ) -> None:
        """`unique_addresses` invents addresses, for a reader that identifies locations by them."""
        self._recording, self._selection, self._header = recording, selection, header
        self._labels_of, self._unique_addresses = labels_of, unique_addresses
        self._strings = {"": 0}
        self._functions: dict[tuple[int, int, int], int] = {}
        self._thread_labels: dict[int, Sample] = {}
        self._location_count = 0
        self._location_of_frame = np.zeros(len(recording.frames.module), np.int64)
        self._pseudo_frames: dict[Label, int] = {}
        """The location ids of frames without code, such as `[truncated]`."""

    def parts(self, rows: EventRows) -> Iterator[bytes]:
        folds = folds_interpreter(self._recording, self._selection, rows.stacks)
        interpreter = frames_of_kind(self._recording, ModuleKind.INTERPRETER)
        stacks = self._recording.stacks
        depths = stacks.depth[rows.stacks].astype(np.int64)
        for batch in batches(depths):
            lengths = depths[batch]
            frames = stacks.frame[unroll(stacks.parent, rows.stacks[batch], lengths)]
            shown = ~(interpreter[frames] & folds[batch].repeat(lengths))
            callers = np.ones(len(frames), np.bool_)
            callers[lengths.cumsum()[lengths > 0] - 1] = False
            shown &= ~(callers & self._is_generated_wrapper(frames))
            ends = np.append(0, shown.cumsum())[lengths.cumsum()]
            locations = self._locate(frames[shown].astype(np.int64)).tolist()
            yield self._samples(rows.take(batch), locations, ends.tolist()).SerializeToString()
        yield self._tables().SerializeToString()

    def _is_generated_wrapper(self, frames: U32) -> Bools:
        """These are left out as callers, since PGO reads only the last call of a stack."""
        table = self._recording.frames
        files, indexes = distinct(table.file[table.first_symbol[frames]].astype(np.int64))
        generated = [bool(_GENERATED_FILE.fullmatch(table.strings[f])) for f in files.tolist()]
        wrappers: Bools = np.array(generated, np.bool_)[indexes] & (table.symbol_count[frames] == 1)
        return wrappers

    def _locate(self, frames: I64) -> I64:
        new, _ = distinct(frames[self._location_of_frame[frames] == 0])
        self._location_of_frame[new] = self._location_count + 1 + np.arange(len(new))
        self._location_count += len(new)
        return self._location_of_frame[frames]

    def _samples(self, rows: EventRows, all_locations: list[int], ends: list[int]) -> Profile:
        part, start = Profile(), 0
        roots = self._recording.stacks.root[rows.stacks].tolist()
        for thread, weight, root, end in zip(
            rows.threads.tolist(), rows.weights.tolist(), roots, ends, strict=True
        ):
            locations = all_locations[start:end][::-1]
            start = end
            if (label := root_label(root)) or not locations:
                label = label or Label(self._recording.process_of(thread).name, kind="process")
                locations.append(self._locate_pseudo_frame(label))
            sample = part.sample.add(location_id=locations, value=(weight,))
            sample.MergeFrom(self._labels(thread))
        return part

    def _locate_pseudo_frame(self, label: Label) -> int:
        if label not in self._pseudo_frames:
            self._location_count += 1
            self._pseudo_frames[label] = self._location_count
        return self._pseudo_frames[label]

    def _labels(self, thread: int) -> Sample:
        if thread not in self._thread_labels:
            sample = self._thread_labels[thread] = Sample()
            for key, value in self._labels_of(self._recording, thread).items():
                sample.label.add(key=self._string(key), str=self._string(value))
        return self._thread_labels[thread]

    def _tables(self) -> Profile:
        recording, header, part = self._recording, self._header, Profile()
        sample_type, period_type = part.sample_type.add(), part.period_type
        sample_type.type, sample_type.unit = map(self._string, header.sample_type)
        period_type.type, period_type.unit = map(self._string, header.period_type)
        hz = recording.run.settings.get("hz")
        part.period = 1
        if self._selection.profile == "cpu" and isinstance(hz, int | float) and hz >= 1:
            part.period = round(SECOND / hz)
        part.time_nanos = min(max(header.unix_ns, 0), _MAX_INT64)
        part.duration_nanos = header.duration_ns
        part.comment.extend(map(self._string, provenance(recording, self._selection)))

        for location_id in range(1, self._location_count + 1):
            part.location.add(id=location_id)
        self._describe_frames(part)
        for label, location_id in self._pseudo_frames.items():
            location = part.location[location_id - 1]
            location.line.add(function_id=self._function(label))
            if self._unique_addresses:
                location.address = MAX_ID + zlib.crc32(printable(label.function).encode())
        for (text, file, start_line), function in self._functions.items():
            # Without a system name, pprof leaves the name as it is instead of shortening it.
            part.function.add(id=function, name=text, filename=file, start_line=start_line)
        part.string_table.extend(map(printable, self._strings))
        return part

    def _describe_frames(self, part: Profile) -> None:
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
            location = part.location[location_id - 1]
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

    def _mappings(self, part: Profile, frames: I64, addresses: U64) -> I64:
        """Each frame's mapping id. Addresses are the file's own, so every mapping starts at 0."""
        module_ids, indexes = distinct(self._recording.frames.module[frames].astype(np.int64))
        highest = np.zeros(len(module_ids), np.uint64)
        np.maximum.at(highest, indexes, addresses)
        modules = [self._recording.module(module) for module in module_ids.tolist()]
        # pprof takes the first mapping for the main program.
        is_library = [".so" in m.name or not m.path.startswith("/") for m in modules]
        ids = np.zeros(len(modules), np.int64)
        for mapping, index in enumerate(np.argsort(is_library, kind="stable").tolist(), 1):
            module, ids[index] = modules[index], mapping
            part.mapping.add(
                id=mapping,
                memory_limit=min(int(highest[index]) + 1, (1 << 64) - 1),
                filename=self._string(module.path or module.name),
                build_id=self._string(module.build_id),
                # Otherwise pprof symbolizes again, with whatever file now has that path.
                has_functions=True,
                has_filenames=True,
                has_line_numbers=True,
                has_inline_frames=True,
            )
        return ids[indexes]

    def _function(self, label: Label, start_line: int = 0) -> int:
        name, file = self._string(label._replace(line=None).text), self._string(label.file or "")
        return self._functions.setdefault((name, file, start_line), len(self._functions) + 1)

    def _string(self, text: str) -> int:
        return self._strings.setdefault(text, len(self._strings))


def compress(parts: Iterable[bytes], out: BinaryIO) -> None:
    with gzip.GzipFile(filename="", mode="wb", compresslevel=1, fileobj=out, mtime=0) as compressed:
        compressed.writelines(parts)


def write(recording: Recording, selection: Selection, out: BinaryIO) -> None:
    encoder = Encoder(recording, selection, ProfileHeader.of(recording, selection))
    compress(encoder.parts(query.totals(recording, selection)), out)
