"""Who waits for locks, who holds them, and who allocates meanwhile."""

from collections import Counter
from functools import cached_property
from typing import Any

from ebpfprof import text
from ebpfprof.analysis.coverage import armed_share
from ebpfprof.analysis.heap.sites import place
from ebpfprof.analysis.waiting.allocations import locked_allocations
from ebpfprof.recording.labels import Label
from ebpfprof.report.layout import Line, Span, Style, cells, fit
from ebpfprof.report.waiting import WaitingSection

_ROWS = 3
_JSON_ROWS = 200
_STAYED_ARMED = 0.95


class LockSection(WaitingSection):
    title = "LOCKS"
    order = 28
    profiles = ("lock_wait", "lock_held")
    for_lock = True

    @cached_property
    def _coverage(self) -> float | None:
        """Of the process that was probed least."""
        if "lock_held" not in self.places:
            return None
        return min(armed_share(self.recording, "locks").values(), default=None)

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
                    "function": caller.function,
                    "file": caller.file,
                    "line": caller.line,
                    "watched": watched,
                    "under_lock": locked,
                    "under_lock_share": locked / watched,
                }
                for caller, locked, watched in self._allocations[:_JSON_ROWS]
            ]
        return {"locks": document}

    def notices(self) -> list[str]:
        if self._coverage is None or self._coverage >= _STAYED_ARMED:
            return []
        return [
            "Locks are taken too often for their probes to stay armed within --max-overhead. The "
            "time held is an estimate, and too low where the probes slowed the program; "
            "allocations under a lock are counted only while they stay armed. --max-overhead off "
            "sees them all."
        ]


SECTION = LockSection
