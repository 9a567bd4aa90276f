"""What the sections on waits and on locks share."""

from functools import cached_property
from typing import Any, ClassVar

from ebpfprof.analysis.heap.sites import place
from ebpfprof.analysis.waiting.longest import Longest, longest_wait
from ebpfprof.analysis.waiting.places import Place, places
from ebpfprof.common import text
from ebpfprof.common.units import MILLISECOND, SECOND
from ebpfprof.output.report.layout import Line, Span, Style, cells, fit, paragraph
from ebpfprof.output.report.section import Finding, Section, Severity, source_of
from ebpfprof.output.report.table import Column
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.waits import GLOBAL_LOCKS

_ROWS = 4
_JSON_ROWS = 20
_WORTH_A_ROW = 0.02
_STUCK_NS = SECOND
_SLOW_LOCK_NS = 100 * MILLISECOND

THREAD_COLUMNS = {
    column.key: column
    for column in (
        Column("offcpu_ns", "BLOCKED", "nanoseconds"),
        Column("wakeups", "WAKE-UPS", "count"),
        Column("runqueue_ns", "QUEUED", "nanoseconds"),
        Column("runqueue_mean_ns", "MEAN", "nanoseconds"),
        Column("runqueue_max_ns", "MAX", "nanoseconds"),
        Column("lock_wait_ns", "LOCK WAIT", "nanoseconds"),
        Column("lock_held_ns", "LOCK HELD", "nanoseconds"),
        Column("allocator_ns", "ALLOCATOR", "nanoseconds"),
    )
}
NOT_ADDITIVE = ("runqueue_mean_ns", "runqueue_max_ns")


class WaitingSection(Section):
    profiles: ClassVar[tuple[str, ...]]
    for_lock: ClassVar[bool]

    @cached_property
    def places(self) -> dict[str, list[Place]]:
        """Of the profiles that were recorded."""
        recorded = [name for name in self.profiles if name in self.recording.run.profiles]
        return {name: places(self.recording, Selection(name)) for name in recorded}

    @cached_property
    def longest(self) -> Longest | None:
        return longest_wait(self.recording, for_lock=self.for_lock) if self.places else None

    def total(self, profile: str) -> int:
        return sum(found.weight for found in self.places.get(profile, []))

    def place_lines(self, profile: str, width: int) -> list[Line]:
        lines, total = [], self.total(profile)
        for found in self.places[profile][:_ROWS]:
            if found.weight >= _WORTH_A_ROW * total:
                figures = (
                    f"{text.percent(found.weight / total):>5} {text.duration(found.weight):>8}  "
                )
                name = GLOBAL_LOCKS.get(found.caller.function) or place(found.caller)
                name = fit(name, width - cells(figures))
                room = width - cells(figures + name)
                call = fit(f" in {found.call}", room) if found.call and room > 12 else ""
                lines.append([Span(figures), Span(name, Style.STRONG), Span(call, Style.FAINT)])
        return lines

    def longest_lines(self, width: int) -> list[Line]:
        return [
            line
            for finding in self._longest_findings()
            for line in paragraph(
                finding.text, width, Style.WARNING if finding.severity else Style.PLAIN
            )
        ]

    def profile_documents(self) -> dict[str, Any]:
        document: dict[str, Any] = dict.fromkeys((*self.profiles, "longest"))
        for profile, found in self.places.items():
            unmeasured = {p.caller.function: p.weight for p in found if not p.caller.is_code}
            document[profile] = {
                "total_ns": self.total(profile),
                "skipped_ns": unmeasured.get("[skipped]", 0),
                "lost_ns": unmeasured.get("[lost]", 0),
                "sites": [_site(p) | {"total_ns": p.weight} for p in found[:_JSON_ROWS]],
            }
        if wait := self.longest:
            thread = self.recording.thread(wait.thread)
            document["longest"] = _site(wait.place) | {
                "pid": self.recording.process_of(wait.thread).pid,
                "tid": thread.tid,
                "thread": thread.name,
                "start_s": wait.start_ns / SECOND,
                "length_ns": wait.end_ns - wait.start_ns,
                "ongoing": wait.ongoing,
            }
        return document

    def findings(self) -> list[Finding]:
        return self._longest_findings()

    def _longest_findings(self) -> list[Finding]:
        if (wait := self.longest) is None:
            return []
        length, thread = wait.end_ns - wait.start_ns, self.recording.thread(wait.thread)
        found = wait.place if wait.place and wait.place.caller.is_code else None
        where = f" at {text.shorten(place(found.caller), 80)}" if found else ""
        if found and found.call and not wait.for_lock:
            where += f" ({text.shorten(found.call, 40)})"
        sentence = (
            f"The longest wait{' for a lock' if wait.for_lock else ''} was "
            f"{'at least ' if wait.ongoing else ''}{text.duration(length)}{where}, "
            f"in thread {thread.name} {thread.tid}."
        )
        severity = Severity.INFO
        if wait.for_lock and wait.ongoing and length >= _STUCK_NS:
            sentence, severity = f"{sentence} It had not ended: a deadlock?", Severity.PROBLEM
        elif wait.for_lock and length >= _SLOW_LOCK_NS:
            severity = Severity.WARNING
        function = found.caller.function if found else None
        span = wait.start_ns, wait.end_ns
        return [Finding(sentence, wait.profile, function, *span, severity, thread.tid)]


def _site(found: Place | None) -> dict[str, Any]:
    if found is None:
        return dict.fromkeys(("function", "file", "line", "call"))
    return source_of(found.caller) | {"call": found.call or None}
