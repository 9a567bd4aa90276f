"""Who waits for locks, who holds them, and who allocates meanwhile."""

from collections import Counter
from functools import cached_property
from typing import Any

from ebpfprof.analysis.coverage import armed_time
from ebpfprof.analysis.heap.sites import place
from ebpfprof.analysis.switching import Switching
from ebpfprof.analysis.waiting.allocations import locked_allocations
from ebpfprof.common import text
from ebpfprof.common.units import MILLISECOND
from ebpfprof.output.report.layout import Line, Span, Style, cells, fit
from ebpfprof.output.report.section import Finding, Severity, source_of
from ebpfprof.output.report.waiting import WaitingSection
from ebpfprof.recording.labels import Label
from ebpfprof.recording.waits import GLOBAL_LOCKS

_ROWS = 3
_JSON_ROWS = 200
_STAYED_ARMED = 0.95
_CONTENDED = 0.1
"""Of the CPU time."""
_WORTH_A_FINDING_NS = 100 * MILLISECOND
_ARMING_NS = 50 * MILLISECOND
_UNREPORTED_NS = 1500 * MILLISECOND


class LockSection(WaitingSection):
    title = "LOCKS"
    order = 28
    profiles = ("lock_wait", "lock_held")
    for_lock = True

    @cached_property
    def _coverage(self) -> float | None:
        """The share of the probed processes' time in which the probes were armed."""
        recording = self.recording
        armed = armed_time(recording, "locks") if "lock_held" in self.places else Counter[int]()
        switching, wanted = Switching(recording), 0
        end = recording.duration_ns - (0 if recording.finished else _UNREPORTED_NS)
        for process in filter(None, map(recording.processes.get, armed)):
            until = max(process.start_ns, min(process.end_ns or end, end) - _ARMING_NS)
            wanted += switching.time_on(process.id, "locks", process.start_ns, until)
        return min(1.0, armed.total() / max(wanted, 1)) if armed else None

    @cached_property
    def _allocations(self) -> list[tuple[Label, int, int]]:
        """Each calling line, with its allocations under a lock and all that were watched."""
        locked, watched = Counter[Label](), Counter[Label]()
        for found in locked_allocations(self.subject.heap):
            locked[found.site.caller] += found.locked
            watched[found.site.caller] += found.watched
        return [(caller, count, watched[caller]) for caller, count in locked.most_common()]

    def lines(self, width: int) -> list[Line]:
        lines: list[Line] = []
        if "lock_wait" in self.places and (self.total("lock_wait") or "lock_held" in self.places):
            lines.append([Span(f"{text.duration(self.total('lock_wait'))} waiting")])
            lines += self.place_lines("lock_wait", width) + self.longest_lines(width)
        if self._coverage is not None:
            held = f"{text.duration(self.total('lock_held'))} held"
            if self._coverage < _STAYED_ARMED:
                held += f", estimated from {text.percent(self._coverage)} of the time"
            lines += [[Span(fit(held, width))], *self.place_lines("lock_held", width)]
        if under := [row for row in self._allocations[:_ROWS] if row[1]]:
            share = sum(r[1] for r in self._allocations) / sum(r[2] for r in self._allocations)
            lines.append(
                [Span(fit(f"{text.percent(share)} of allocations made under a lock", width))]
            )
        for caller, locked, watched in under:
            figures = f"{text.percent(locked / watched):>5} of those at "
            lines.append(
                [Span(figures), Span(fit(place(caller), width - cells(figures)), Style.STRONG)]
            )
        return lines

    def document(self) -> dict[str, Any]:
        if not self.places:
            return {"locks": None}
        document = self.profile_documents() | {"coverage": self._coverage, "allocations": None}
        if self._coverage is None:
            document["lock_held"] = None
        if self._allocations:
            document["allocations"] = [
                {
                    **source_of(caller),
                    "watched": watched,
                    "under_lock": locked,
                    "under_lock_share": locked / watched,
                }
                for caller, locked, watched in self._allocations[:_JSON_ROWS]
            ]
        return {"locks": document}

    def findings(self) -> list[Finding]:
        found, ran = super().findings(), self.subject.cpu_health.weight
        for site in self.places.get("lock_wait", []):
            lock = GLOBAL_LOCKS.get(site.caller.function)
            if lock and site.weight > max(_WORTH_A_FINDING_NS, _CONTENDED * ran):
                sentence = (
                    f"Threads waited {text.duration(site.weight)} for {lock}, and ran for "
                    f"{text.duration(ran)}."
                )
                finding = Finding(
                    sentence,
                    "lock_wait",
                    site.caller.function,
                    severity=Severity.WARNING,
                    module=site.caller.module,
                )
                found.append(finding)
        return found

    def notices(self) -> list[str]:
        if self._coverage is None or self._coverage >= _STAYED_ARMED:
            return []
        return [
            f"The lock probes were armed for {text.percent(self._coverage)} of the time. The time "
            "held is an estimate, and too low where they slowed the program; allocations under a "
            "lock count only while they stay armed. --max-overhead off keeps them armed."
        ]


SECTION = LockSection
