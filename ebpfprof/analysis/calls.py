"""What `--calls` counted, by function and by thread."""

from collections.abc import Iterable
from functools import cache, cached_property, partial

import msgspec
from msgspec.structs import replace

from ebpfprof.analysis.coverage import armed_share, armed_time
from ebpfprof.analysis.waiting.times import ALLOCATOR, ThreadTimes
from ebpfprof.recording.facts import CallCounts, OtherCalls, ProcessCalls
from ebpfprof.recording.reader import Recording

OTHER = "[other]"
_PER_CALL = "lock_wait", "lock_held", ALLOCATOR


class CallFigures(msgspec.Struct, kw_only=True):
    """A row of the table of calls. Times and bytes cover only the timed calls."""

    calls: int
    timed: int
    total_ns: int | None = None
    mean_ns: float | None = None
    max_ns: int | None = None
    bytes_per_call: float | None = None
    lock_wait_ns_per_call: float | None = None
    lock_held_ns_per_call: float | None = None
    allocator_ns_per_call: float | None = None
    function: str
    module: str
    pid: int | None = None
    tid: int | None = None
    thread: str = OTHER


def figures(counts: CallCounts) -> CallFigures:
    timed = counts.timed
    return CallFigures(
        calls=counts.calls,
        timed=timed,
        total_ns=counts.nanoseconds if timed else None,
        mean_ns=counts.nanoseconds / timed if timed else None,
        max_ns=counts.longest if timed else None,
        bytes_per_call=counts.bytes / timed if timed and counts.bytes is not None else None,
        function=counts.function,
        module=counts.module,
    )


def by_function(rows: Iterable[CallCounts]) -> list[CallCounts]:
    """Adds up the threads. The function with the most time comes first."""
    merged: dict[tuple[str, str], CallCounts] = {}
    for row in rows:
        key = row.function, row.module
        merged[key] = merged[key].plus(row) if key in merged else row
    return sorted(merged.values(), key=_rank)


def _rank(row: CallCounts) -> tuple[int, int]:
    return -row.nanoseconds, -row.calls


class Calls:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    @property
    def collected(self) -> bool:
        return bool(self.counts or self._recording.run.settings.get("calls"))

    @cached_property
    def counts(self) -> list[CallCounts]:
        """For each function and thread, with the most time first."""
        return [row for _, row in self._by_process]

    @cached_property
    def threads(self) -> list[CallFigures]:
        """`counts` as rows of the table, with the time per call in locks and in the allocator."""
        recording, times, rows = self._recording, ThreadTimes(self._recording), []
        within = cache(partial(times.within, functions={row.function for row in self.counts}))
        for process, counts in self._by_process:
            per_call = {
                f"{name}_ns_per_call": within(name)(counts.thread, counts.function) / counts.calls
                for name in _PER_CALL
                if counts.thread and counts.calls and times.knows(name, process)
            }
            row = replace(figures(counts), **per_call)
            if process in recording.processes:
                row = replace(row, pid=recording.processes[process].pid)
            thread = recording.thread(counts.thread)
            rows.append(replace(row, tid=thread.tid, thread=thread.name) if counts.thread else row)
        return rows

    @cached_property
    def _by_process(self) -> list[tuple[int, CallCounts]]:
        """A compiler's clones of a function count as that function."""
        recording = self._recording
        heap_share, heap_ns = armed_share(recording, "heap"), armed_time(recording, "heap")
        own_ns = armed_time(recording, "calls")
        merged: dict[tuple[int, int, str, str], CallCounts] = {}
        for fact in recording.facts(ProcessCalls).values():
            id = fact.process
            # The heap probes count the bytes, so they must have been armed all the time.
            has_bytes = heap_share.get(id, 0) > 0.999 and heap_ns[id] >= 0.9 * own_ns[id]
            for row in fact.rows if has_bytes else (replace(r, bytes=None) for r in fact.rows):
                key = id, row.thread, row.function, row.module
                merged[key] = merged[key].plus(row) if key in merged else row
        for other in recording.facts(OtherCalls).values():
            merged[0, 0, OTHER, ""] = CallCounts(0, OTHER, "", other.calls, 0, 0, 0, 0, None)
        return sorted(((key[0], row) for key, row in merged.items()), key=lambda p: _rank(p[1]))
