"""What `--calls` counted, by function and thread."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from msgspec.structs import asdict

from ebpfprof.analysis.coverage import armed_share, armed_time
from ebpfprof.recording.facts import OtherCalls, ProcessCalls
from ebpfprof.recording.reader import Recording

OTHER = "[other]"


@dataclass(frozen=True)
class Calls:
    function: str
    module: str = ""
    process: int = 0
    thread: int = 0
    """0 for several."""
    calls: int = 0
    timed: int = 0
    """Calls whose end was seen. Times and bytes are of these."""
    cut: int = 0
    nanoseconds: int = 0
    longest: int = 0
    bytes: int | None = None

    @property
    def mean_ns(self) -> float | None:
        return self.nanoseconds / self.timed if self.timed else None

    @property
    def max_ns(self) -> int | None:
        return self.longest if self.timed else None

    @property
    def bytes_per_call(self) -> float | None:
        return self.bytes / self.timed if self.timed and self.bytes is not None else None

    def plus(self, other: Self) -> Self:
        return replace(
            self,
            thread=0,
            calls=self.calls + other.calls,
            timed=self.timed + other.timed,
            cut=self.cut + other.cut,
            nanoseconds=self.nanoseconds + other.nanoseconds,
            longest=max(self.longest, other.longest),
            bytes=None if self.bytes is None or other.bytes is None else self.bytes + other.bytes,
        )


def by_thread(recording: Recording) -> list[Calls]:
    """The dearest first. A compiler's copies of a function count as that function."""
    rows = []
    heap_share, heap_ns = armed_share(recording, "heap"), armed_time(recording, "heap")
    own_ns = armed_time(recording, "calls")
    for fact in recording.facts(ProcessCalls).values():
        process = fact.process
        # Bytes are counted by the heap's probes, so only while those are armed.
        has_bytes = heap_share.get(process, 0) > 0.999 and heap_ns[process] >= 0.9 * own_ns[process]
        for row in fact.rows:
            calls = Calls(process=process, **asdict(row))
            rows.append(calls if has_bytes else replace(calls, bytes=None))
    rows += [Calls(OTHER, calls=fact.calls) for fact in recording.facts(OtherCalls).values()]
    return _merged(rows, per_thread=True)


def by_function(rows: Iterable[Calls]) -> list[Calls]:
    return _merged(rows, per_thread=False)


def _merged(rows: Iterable[Calls], per_thread: bool) -> list[Calls]:
    merged: dict[object, Calls] = {}
    for row in rows:
        key = row.function, row.module, per_thread and (row.process, row.thread)
        total = merged[key].plus(row) if key in merged else row
        merged[key] = replace(total, thread=row.thread if per_thread else 0)
    return sorted(merged.values(), key=lambda row: (-row.nanoseconds, -row.calls))
